"""What the keys of each name have used."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Gauge

Outcome = Literal["completed", "aborted", "limited", "refused", "invalid", "failed"]

_OUTCOMES: tuple[str, ...] = get_args(Outcome)
_TOKENS = {
    "prompt_tokens": "Prompt tokens, by key.",
    "output_tokens": "Tokens generated, by key.",
    "verified_tokens": "Draft tokens verified, by key.",
    "accepted_tokens": "Draft tokens accepted, by key.",
}
# Up to so many names, each series starts at 0, so that PromQL sees its first increase.
_MAX_IDLE_NAMES = 200


class KeyMetrics:
    """It writes its own text, and formats a name's lines only when they have changed.

    prometheus_client formats every series at every scrape, and no stream runs meanwhile.
    """

    def __init__(self, labels: Mapping[str, str], registry: CollectorRegistry) -> None:
        self._labels, self._registry = labels, registry
        self._prefix = "".join(f'{name}="{_escaped(value)}",' for name, value in labels.items())
        # For each name, its tokens of each kind and its requests of each outcome.
        self._counts: defaultdict[str, dict[str, int]] = defaultdict(dict.fromkeys(_TOKENS, 0).copy)
        self._changed: set[str] = set()
        # For each counter, its heading and then each name's lines.
        texts = {"requests": "Finished HTTP requests, by key and outcome.", **_TOKENS}
        self._lines = {counter: {"": _heading(counter, text)} for counter, text in texts.items()}

    def follow_file(self, is_loaded: Callable[[], bool], count_keys: Callable[[], int]) -> None:
        for name, text, read in (
            ("key_file_ok", "0 while the key file is refused, and older keys are used.", is_loaded),
            ("keys", "Keys that are valid now.", count_keys),
        ):
            gauge = Gauge(f"draftgate_{name}", text, list(self._labels), registry=self._registry)
            gauge.labels(*self._labels.values()).set_function(read)

    def finished(self, name: str, outcome: Outcome, prompt_tokens: int, output_tokens: int) -> None:
        counts = self._counts_of(name)
        counts[outcome] = counts.get(outcome, 0) + 1
        counts["prompt_tokens"] += prompt_tokens
        counts["output_tokens"] += output_tokens

    def drafted(self, name: str, verified_tokens: int, accepted_tokens: int) -> None:
        counts = self._counts_of(name)
        counts["verified_tokens"] += verified_tokens
        counts["accepted_tokens"] += accepted_tokens

    def export(self, names: Collection[str]) -> bytes:
        """In Prometheus' text format. `names` are those of the keys that are valid now."""
        for name in names if len(names) <= _MAX_IDLE_NAMES else ():
            if len(self._counts.get(name, ())) < len(_TOKENS) + len(_OUTCOMES):
                self._counts[name] = dict.fromkeys(_OUTCOMES, 0) | self._counts_of(name)
        while self._changed:
            self._format(self._changed.pop())
        return "".join(map("".join, (lines.values() for lines in self._lines.values()))).encode()

    def _counts_of(self, name: str) -> dict[str, int]:
        self._changed.add(name)
        return self._counts[name]

    def _format(self, name: str) -> None:
        """A key's name needs no escaping: the key file allows no sign that would."""
        counts, labels = self._counts[name], f'{self._prefix}key_name="{name}"'
        for counter in _TOKENS:
            self._lines[counter][name] = (
                f"draftgate_key_{counter}_total{{{labels}}} {counts[counter]}\n"
            )
        self._lines["requests"][name] = "".join(
            f'draftgate_key_requests_total{{{labels},outcome="{outcome}"}} {counts[outcome]}\n'
            for outcome in _OUTCOMES
            if outcome in counts
        )


def _heading(counter: str, text: str) -> str:
    name = f"draftgate_key_{counter}_total"
    return f"# HELP {name} {text}\n# TYPE {name} counter\n"


def _escaped(value: str) -> str:
    return value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
