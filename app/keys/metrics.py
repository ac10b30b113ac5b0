"""The Prometheus counters of what the keys of each name have used."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from ..asgi import CLIENT_LEFT
from ..request_context import DRAFTING_COUNTS, RequestContext

_OUTCOMES = ("completed", "aborted", "limited", "refused", "invalid", "failed")
_OUTCOME_OF_STATUS = {CLIENT_LEFT: "aborted", 429: "limited", 503: "refused"}
_TOKENS = {
    "prompt_tokens": "Prompt tokens, by key.",
    "output_tokens": "Tokens generated, by key.",
    **{name: f"{text}, by key." for name, text in DRAFTING_COUNTS.items()},
}
# With at most this many names, every series starts at 0, so that PromQL sees its first increase.
_MAX_IDLE_NAMES = 200


class KeyMetrics:
    """Writes Prometheus' text itself, and formats a name's lines only when they have changed.

    A `prometheus_client` collector formats every series at every scrape, while no stream runs.
    With 10,000 names that takes at least six times as long, about 0.6 s.
    """

    def __init__(self, labels: Mapping[str, str]) -> None:
        self._prefix = "".join(f'{name}="{_escaped(value)}",' for name, value in labels.items())
        # For each name, its tokens of each kind and its requests of each outcome.
        self._counts: defaultdict[str, dict[str, int]] = defaultdict(dict.fromkeys(_TOKENS, 0).copy)
        self._changed: set[str] = set()
        # For each counter, its heading and then each name's lines.
        texts = {"requests": "Finished HTTP requests, by key and outcome.", **_TOKENS}
        self._lines = {counter: {"": _heading(counter, text)} for counter, text in texts.items()}

    def finished(self, ctx: RequestContext, status: int) -> None:
        if ctx.key_name is None:
            return
        if ctx.background is not None and ctx.background.cancelling():
            status = CLIENT_LEFT
        counts, outcome = self._counts_of(ctx.key_name), _outcome(status)
        counts[outcome] = counts.get(outcome, 0) + 1
        if ctx.usage is not None:
            counts["prompt_tokens"] += ctx.usage.prompt_tokens
            counts["output_tokens"] += ctx.usage.output_tokens

    def add(self, name: str, more: Mapping[str, int]) -> None:
        counts = self._counts_of(name)
        for counter, count in more.items():
            counts[counter] += count

    def export(self, names: Collection[str]) -> bytes:
        """The text of a scrape. `names` are those of the keys that are valid now."""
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
        """A key's name needs no escaping: the key file allows no character that would."""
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


def _outcome(status: int) -> str:
    if status < 400:
        return "completed"
    return _OUTCOME_OF_STATUS.get(status, "invalid" if status < 500 else "failed")


def _heading(counter: str, text: str) -> str:
    name = f"draftgate_key_{counter}_total"
    return f"# HELP {name} {text}\n# TYPE {name} counter\n"


def _escaped(value: str) -> str:
    return value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
