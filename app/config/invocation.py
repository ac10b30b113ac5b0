"""How a gateway was started, so that `draftgate status` can give commands for that deployment."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from drafters.releases import installed_release

from .export import secrets_among
from .flags import read_flags
from .layers import OWN_OPTIONS, PRESET, Layer, flag_of, option_name

_NAMES = {key: name for name, key in OWN_OPTIONS.items()}


class Invocation(NamedTuple):
    # The arguments of `serve`. A variable is written as its flag, and each of ours as one word.
    arguments: list[str]
    # The flags that are left out, because they hold a secret.
    secrets: list[str]


def invocation_of(
    variables: Layer, flags: Layer, config: Path | None, for_vllm: Iterable[str]
) -> Invocation:
    given, replaces_drafter = (
        flags.over(variables),
        flags.replaces_drafter or variables.replaces_drafter,
    )
    found = Invocation([f"--config={config}"] if config else [], [])

    def add(flag: str, value: object, *words: str) -> None:
        if secrets_among({option_name(flag): value}):
            found.secrets.append(flag)
        else:
            found.arguments.extend(words)

    if replaces_drafter and (config or PRESET in given.settings):
        found.arguments.append("--speculative-config={}")
    for key, setting in given.settings.items():
        prefix = "speculative_config." * (key[0] == "drafter")
        flag, value = flag_of(_NAMES.get(key, prefix + key[-1])), setting.value
        add(flag, value, f"{flag}={value if isinstance(value, str) else json.dumps(value)}")
    for one in read_flags(list(for_vllm), installed_release()):
        words = (
            [f"{one.spelling}={one.values[0]}"]
            if len(one.values) == 1
            else [one.spelling, *one.values]
        )
        add(flag_of(one.name) if one.name else one.spelling, " ".join(one.values) or True, *words)
    return found
