"""Take Draftgate's own flags out of a `vllm serve` command line.

argparse cannot do it: not knowing vLLM's flags, it cannot tell their values from the model.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from ...errors import UsageError
from ..deployment import Server
from .layer import OWN_OPTIONS, Layer, option_name

_NAMES = (*OWN_OPTIONS, "config")
# vLLM takes any unambiguous beginning of its flags. Those that only we have must be spelt out, or
# `--api-key` would be short for `--api-key-file`.
_DRAFTER_FLAGS = ("max_spec_tokens", "spec_lookup", "max_lookup_tokens")
_OURS_ALONE = {*Server.model_fields, *_DRAFTER_FLAGS} - {"host", "port"}
_VLLMS_TOO = [name for name in _NAMES if name not in _OURS_ALONE]
_SWITCHES = [name for name, field in Server.model_fields.items() if field.annotation is bool]


@dataclass(frozen=True)
class Flags:
    layer: Layer
    config: str | None
    for_vllm: tuple[str, ...]


def split_flags(argv: Sequence[str]) -> Flags:
    own: dict[str, tuple[str, str]] = {}
    for_vllm: list[str] = []
    words = deque(argv)
    # A bare word after one of vLLM's flags may be its value, so vLLM decides there.
    may_be_model = True
    while words:
        word = words.popleft()
        flag, equals, value = word.partition("=")
        if name := _own_name(flag):
            if name in _SWITCHES and not equals:
                value = "true"
            elif not equals:
                if not words or words[0].startswith("--"):
                    raise UsageError(f"{flag} needs a value. Write it as `{flag} VALUE`.")
                value = words.popleft()
            own[name] = (value, flag)  # As in vLLM, the last of a repeated flag wins.
            may_be_model = True
        elif may_be_model and not word.startswith("-"):
            if "model" in own and own["model"][0] != word:
                raise UsageError(
                    f"Both {own['model'][0]!r} and {word!r} stand where the model goes. "
                    "Name one model."
                )
            own["model"] = (word, "MODEL")
        else:
            for_vllm.append(word)
            may_be_model = False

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
    matches = [name] if name in _NAMES else [own for own in _VLLMS_TOO if own.startswith(name)]
    if len(matches) != 1 or (dot and matches[0] != "speculative_config"):
        return None
    return matches[0] + dot + rest
