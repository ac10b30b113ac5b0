"""Split a command line into the model, Draftgate's own flags, and vLLM's."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from drafters.releases import installed_release

from ...errors import UsageError
from ..deployment import Server
from ..vllm_flags import take_flag
from .layer import OWN_OPTIONS, Layer, option_name

_NAMES = (*OWN_OPTIONS, "config")
# vLLM takes any unambiguous beginning of its flags. Those that only we have must be spelt out, or
# `--api-key` would be short for `--api-key-file`.
_DRAFTER_FLAGS = ("max_spec_tokens", "spec_lookup", "max_lookup_tokens")
_OURS_ALONE = {*Server.model_fields, *_DRAFTER_FLAGS} - {"host", "port"}
_SHARED_WITH_VLLM = [name for name in _NAMES if name not in _OURS_ALONE]
_SWITCHES = [name for name, field in Server.model_fields.items() if field.annotation is bool]


@dataclass(frozen=True)
class Flags:
    layer: Layer
    config: str | None
    for_vllm: tuple[str, ...]


def split_flags(argv: Sequence[str]) -> Flags:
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
            for_vllm += take_flag(words, release)[1]
        else:
            word = words.popleft()
            if "model" in own and own["model"][0] != word:
                raise UsageError(
                    f"Both {own['model'][0]!r} and {word!r} stand where the model goes. "
                    "Name one model."
                )
            own["model"] = (word, "MODEL")

    config, _ = own.pop("config", (None, ""))
    layer = Layer()
    for name, (value, flag) in own.items():
        layer.set_option(name, value, flag)
    return Flags(layer, config, tuple(for_vllm))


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
