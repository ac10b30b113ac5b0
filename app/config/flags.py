"""Split a command line into the model, Draftgate's own flags and vLLM's, without importing vLLM.

vLLM's flags are read from the table in `drafters.vllm_names`, and are never rewritten. vLLM's own
parser gets the same words at the last step, so a flag that is newer than the table still works.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from drafters.releases import Release, installed_release
from drafters.vllm_names import Name, names_in

from ..errors import UsageError
from .deployment import Deployment, Server
from .layers import OWN_OPTIONS, Layer, json_or_text, merge, nest, option_name

_NAMES = (*OWN_OPTIONS, "config")
# vLLM accepts any unambiguous prefix of a flag. A flag that only Draftgate has must be spelt out,
# or `--api-key` would be short for `--api-key-file`.
_DRAFTER_FLAGS = ("max_spec_tokens", "spec_lookup", "max_lookup_tokens", "draft_vocab_size")
_OURS_ALONE = {*Server.model_fields, *_DRAFTER_FLAGS} - {"host", "port"}
_SHARED_WITH_VLLM = [name for name in _NAMES if name not in _OURS_ALONE]
_SWITCHES = [name for name, field in Server.model_fields.items() if field.annotation is bool]
# As in argparse, a negative number and a text with a space are values.
_FLAG = re.compile(r"-(?![\d.]+$)[^\s=]+(=.*)?", re.DOTALL)
_MAX_VALUES = {"0": 0, "1": 1, "?": 1, "append": 1}


@dataclass(frozen=True)
class Flag:
    spelling: str
    # The table's row, or None if the flag is unknown or an ambiguous prefix.
    row: Name | None
    values: tuple[str, ...] = ()
    # True for `--no-x`, and for `--disable-x` where that is the opposite of `--enable-x`.
    negated: bool = False

    @property
    def name(self) -> str | None:
        """The option's full name, with any dotted key."""
        if self.row is None:
            return None
        _, dot, path = self.spelling.partition(".")
        return option_name(self.row.short_for or self.row.name) + dot + path


class CommandLine(NamedTuple):
    layer: Layer
    config: str | None
    for_vllm: tuple[str, ...]


def split_flags(argv: Sequence[str]) -> CommandLine:
    own: dict[str, tuple[str, str]] = {}
    for_vllm: list[str] = []
    words, release = deque(argv), installed_release()
    while words:
        flag, equals, value = words[0].partition("=")
        if name := _own_name(flag):
            words.popleft()
            if name in _SWITCHES and not equals:
                value = "true"
            elif not equals:
                if not words or words[0].startswith("--"):
                    raise UsageError(f"{flag} needs a value. Write it as `{flag} VALUE`.")
                value = words.popleft()
            own[name] = (value, flag)  # As in vLLM, the last of a repeated flag wins.
        elif flag.startswith("-"):
            for_vllm += _take_flag(words, release)[1]
        else:
            word = words.popleft()
            if "model" in own and own["model"][0] != word:
                raise UsageError(
                    f"Both {own['model'][0]!r} and {word!r} were given as the model. "
                    "Name one model."
                )
            own["model"] = (word, "MODEL")

    config, _ = own.pop("config", (None, ""))
    layer = Layer()
    for name, (value, flag) in own.items():
        layer.set_option(name, value, flag)
    return CommandLine(layer, config, tuple(for_vllm))


def _own_name(flag: str) -> str | None:
    head, dot, rest = flag.partition(".")
    if head == "-sc":
        head = "--speculative-config"
    if not head.startswith("--"):
        return None
    name = option_name(head)
    matches = (
        [name] if name in _NAMES else [own for own in _SHARED_WITH_VLLM if own.startswith(name)]
    )
    if len(matches) != 1 or (dot and matches[0] != "speculative_config"):
        return None
    return matches[0] + dot + rest


def _take_flag(words: deque[str], release: Release) -> tuple[Flag, list[str]]:
    """Remove the first flag and its values from `words`, and return it with the words removed.

    An unknown flag takes every word up to the next flag.
    """
    taken = [words.popleft()]
    spelling, equals, value = taken[0].partition("=")
    if spelling.startswith("-O"):  # vLLM takes -O3, -O=3 and -O 3.
        value = taken[0][2:].lstrip("=")
        spelling, equals = "-O", value
    row, negated = _look_up(spelling, release)
    max_values = _MAX_VALUES.get(row.nargs) if row else None
    while not equals and words and not _FLAG.fullmatch(words[0]) and len(taken) - 1 != max_values:
        taken.append(words.popleft())
    return Flag(spelling, row, (value,) if equals else tuple(taken[1:]), negated), taken


def read_flags(words: Sequence[str], release: Release) -> list[Flag]:
    """`words` are a deployment's `engine_flags`, so the model is not among them."""
    left, flags = deque(words), []
    while left:
        flags.append(_take_flag(left, release)[0])
    return flags


def engine_options(deployment: Deployment, release: Release) -> dict[str, Any]:
    """vLLM's options by full name, from the file and then the flags, with dotted keys nested."""
    flags = read_flags(deployment.engine_flags, release)
    return _fold([*_from_file(deployment, release), *_from_flags(flags)])


def options_of(flags: Iterable[Flag]) -> dict[str, Any]:
    """The `engine` section of a file that means what these flags do."""
    return _fold(_from_flags(flags))


def _look_up(spelling: str, release: Release) -> tuple[Name | None, bool]:
    names = names_in(release)
    head = spelling.partition(".")[0].replace("_", "-")
    head = "--optimization-level" if head == "-O" else head
    matches = [head] if head in names else [name for name in names if name.startswith(head)]
    if len(matches) != 1:
        return None, False
    row = names[matches[0]]
    opposite = row.kind == "switch" and row.name.startswith("--") and bool(row.short_for)
    return row, opposite or matches[0] != row.name


def _from_file(deployment: Deployment, release: Release) -> Iterator[tuple[str, Any]]:
    for key, value in deployment.engine.items():
        row, negated = _look_up(f"--{key}", release)
        name = Flag(key, row).name or key
        if negated:
            yield name, str(value).lower() != "true"
        else:
            yield name, _typed(value, numbers=False) if isinstance(value, str) else value


def _from_flags(flags: Iterable[Flag]) -> Iterator[tuple[str, Any]]:
    appended: dict[str, list[Any]] = {}
    for flag in flags:
        name = flag.name or option_name(flag.spelling)
        nargs = flag.row.nargs if flag.row else "+" if len(flag.values) > 1 else "?"
        numbers = flag.row is None or flag.row.kind != "text"
        values = [word if "." in name else _typed(word, numbers) for word in flag.values]
        if flag.negated:
            yield name, False
        elif nargs == "append":
            appended[name] = [*appended.get(name, ()), *values]
            yield name, appended[name]
        elif nargs in ("+", "*"):
            yield name, values
        else:
            yield name, values[0] if values else True


def _fold(options: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """As in vLLM, a repeated option's last value wins, and dotted keys replace their option."""
    plain: dict[str, Any] = {}
    dotted: dict[str, Any] = {}
    for name, value in options:
        if "." in name:
            dotted = merge(dotted, nest(name, value))
        else:
            plain[name] = value
    return plain | dotted


def _typed(word: str, numbers: bool) -> Any:
    """Read a JSON object, or a number that prints as the same word, so that 1.10 stays text."""
    value = json_or_text(word)
    number = numbers and type(value) in (int, float) and str(value) == word
    return value if number or isinstance(value, dict) else word
