"""Read vLLM's flags without vLLM, and refuse the names that its parser would."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import drafters
from drafters.releases import Release
from drafters.vllm_names import all_names, names_in

from ..errors import UsageError
from ..utils.text import suggest
from .deployment import Deployment
from .refused import refuse_option, refuse_variables, successor
from .sources.layer import OWN_OPTIONS, option_name

# As in argparse, a negative number and a text with a space are values.
_FLAG = re.compile(r"-(?![\d.]+$)[^\s=]+(=.*)?", re.DOTALL)
_ON_BY_DEFAULT = ("enable_flash_late_interaction", "cohere_is_reasoning_model")


class Flag(NamedTuple):
    spelling: str
    # The option, with any dotted key. None if the release has no such flag, or several that fit.
    name: str | None
    values: list[str]


def read_flags(words: Sequence[str], release: Release) -> list[Flag]:
    flags: list[Flag] = []
    for word in words:
        if re.fullmatch(r"-O.*", word):
            flags.append(Flag("-O", "optimization_level", [word[2:].lstrip("=")] * (word != "-O")))
        elif _FLAG.fullmatch(word):
            spelling, equals, value = word.partition("=")
            flags.append(Flag(spelling, _option(spelling, release), [value] if equals else []))
        elif flags:
            flags[-1].values.append(word)
    return flags


def _option(spelling: str, release: Release) -> str | None:
    head, dot, key = spelling.partition(".")
    head, names = head.replace("_", "-"), names_in(release)
    fitting = [head] if head in names else [name for name in names if name.startswith(head)]
    if len(fitting) != 1:
        return None
    known = names[fitting[0]]
    option = option_name(known.short_for or known.name)
    # `--no-x` is the opposite of `--x`, and so is `--disable-x` of `--enable-x`.
    opposite = known.kind == "switch" and fitting[0].startswith("--") and bool(known.short_for)
    return "no_" * (opposite or fitting[0] != known.name) + option + dot + key


def refuse_unknown_names(
    deployment: Deployment, environ: Mapping[str, str], release: Release
) -> None:
    names = names_in(release)
    flags = [name for name in names if name.startswith("--")]
    flags += [f"--{name.replace('_', '-')}" for name in OWN_OPTIONS]
    for flag in read_flags(deployment.engine_flags, release):
        if flag.name is None:
            advice = _advice(flag.spelling, flags, release)
            raise UsageError(
                f"Neither Draftgate nor vLLM {release} has the flag {flag.spelling}. {advice}"
            )
    for key in deployment.engine:
        if (name := "--" + key.partition(".")[0].replace("_", "-")) not in names:
            where, advice = deployment.origin("engine", key), _advice(name, flags, release)
            raise UsageError(f"{where}: vLLM {release} has no option {key!r}. {advice}")
    _refuse_unknown_drafter(deployment, release)
    for name, value in engine_options(deployment, release):
        if name == "api_server_count":
            refuse_option(name, value)
        elif str(value).lower() == str(on := name not in _ON_BY_DEFAULT).lower():
            refuse_option(name, on)
    refuse_variables(environ)


def engine_options(deployment: Deployment, release: Release) -> Iterator[tuple[str, Any]]:
    """Those of the file and then the flags', by their full names."""
    yield from deployment.engine.items()
    for spelling, name, values in read_flags(deployment.engine_flags, release):
        name = name or option_name(spelling)
        if name.startswith("no_"):
            yield name[3:], False
        else:
            yield name, values[0] if values else True


def _refuse_unknown_drafter(deployment: Deployment, release: Release) -> None:
    names, drafter = names_in(release), deployment.drafter
    for key in drafter.options:
        if f"drafter.{key}" not in names:
            keys = [name.partition(".")[2] for name in names if name.startswith("drafter.")]
            advice = suggest(key, keys, f"vLLM {release} has none like it, so remove it.")
            where = deployment.origin("drafter", key)
            raise UsageError(f"{where}: unknown drafter key {key!r}. {advice}")
    method = drafter.method and drafters.find(drafter.method)
    if method and not drafters.is_known(method) and f"method.{method.vllm_name}" not in names:
        ours = [known.name for known in drafters.methods()]
        advice = suggest(method.name, ours, f"Choose one of {', '.join(ours)}.")
        where = deployment.origin("drafter", "method")
        raise UsageError(
            f"{where}: vLLM {release} has no drafting method {method.name!r}. {advice}"
        )


def _advice(flag: str, flags: Sequence[str], release: Release) -> str:
    if cure := successor(option_name(flag)):
        return cure
    for known in all_names():
        if known.name == flag and not known.is_in(release):
            if known.last:
                return f"vLLM {known.last} was the last to have it. Remove it."
            return f"It came with vLLM {known.first}. Remove it, or upgrade vLLM."
    return suggest(flag, flags, "`vllm serve --help=all` lists the options.")
