"""Refuse a flag, an option, a drafter key or a method that vLLM does not have.

`check` takes vLLM's names from the table of a release, and `serve` from the installed vLLM.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

import drafters
from drafters.releases import Release
from drafters.vllm_names import all_names, names_in

from ..errors import UsageError
from ..utils.text import nearest, suggest
from .deployment import Deployment
from .refused import refuse_option, refuse_variables, successor
from .sources.layer import OWN_OPTIONS, flag_of, option_name
from .vllm_flags import engine_options, read_flags

LIST_OPTIONS = "`draftgate serve --help=all` lists the options."
_ON_BY_DEFAULT = ("enable_flash_late_interaction", "cohere_is_reasoning_model")


def refuse_unknown_names(
    deployment: Deployment, environ: Mapping[str, str], release: Release
) -> None:
    """What `serve` would refuse by name on that release, with no vLLM here."""
    names = names_in(release)
    for flag in read_flags(deployment.engine_flags, release):
        if flag.row is None:
            raise unknown_flag(flag.spelling, names, release)
    refuse_unknown_options(deployment, names, release)
    keys, methods = (
        [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
        for prefix in ("drafter.", "method.")
    )
    refuse_unknown_drafter(deployment, keys, methods, str(release))
    for name, value in engine_options(deployment, release).items():
        if name == "api_server_count":
            refuse_option(name, value)
        elif str(value).lower() == str(on := name not in _ON_BY_DEFAULT).lower():
            refuse_option(name, on)
    refuse_variables(environ)


def unknown_flag(flag: str, vllm_flags: Iterable[str], release: Release) -> UsageError:
    known = [*_long(vllm_flags), *map(flag_of, OWN_OPTIONS)]
    hint = _history(flag, release) or suggest(flag, known, LIST_OPTIONS)
    return UsageError(f"Neither Draftgate nor vLLM {release} has the flag {flag}. {hint}")


def refuse_unknown_options(
    deployment: Deployment, vllm_flags: Iterable[str], release: Release
) -> None:
    """The keys under `engine`."""
    known = set(map(option_name, _long(vllm_flags))) - {"config", "help"}
    for key in deployment.engine:
        if (name := key.partition(".")[0]) not in known:
            hint = _history(flag_of(name), release) or suggest(
                name, [*known, *OWN_OPTIONS], "Remove it."
            )
            where = deployment.origin("engine", key)
            raise UsageError(f"{where}: vLLM {release} has no option {name!r} for a file. {hint}")


def refuse_unknown_drafter(
    deployment: Deployment, vllm_keys: Collection[str], vllm_methods: Collection[str], version: str
) -> None:
    drafter = deployment.drafter
    for key in drafter.options:
        if key not in vllm_keys:
            hint = suggest(key, vllm_keys, f"vLLM {version} has none like it, so remove it.")
            where = deployment.origin("drafter", key)
            raise UsageError(f"{where}: unknown drafter key {key!r}. {hint}")
    method = drafters.find(drafter.method or "none")
    if method.name != "none" and method.vllm_name not in vllm_methods:
        ours = [known.name for known in drafters.methods()]
        hint = suggest(method.name, ours, f"Upgrade vLLM, or choose one of {', '.join(ours)}.")
        where = deployment.origin("drafter", "method")
        raise UsageError(
            f"{where}: vLLM {version} has no drafting method {drafter.method!r}. {hint}"
        )


def refuse_near_misses(flags: Sequence[str], others: Sequence[str] = ()) -> None:
    """With no vLLM to refuse it, a misspelt flag of ours would pass for one of vLLM's."""
    names = {*OWN_OPTIONS, "config", *others} - {"log_format"}  # vLLM has --load-format.
    ours = list(map(flag_of, names))
    for flag in (word.partition("=")[0] for word in flags if word.startswith("--")):
        if meant := nearest(flag.replace("_", "-"), ours, cutoff=0.82):
            raise UsageError(f"There is no flag {flag}. Did you mean {meant!r}?")


def _long(flags: Iterable[str]) -> list[str]:
    return [flag for flag in flags if flag.startswith("--")]


def _history(flag: str, release: Release) -> str | None:
    """The hint for a flag that another vLLM release has, or had."""
    if hint := successor(option_name(flag)):
        return hint
    for row in all_names():
        if row.name == flag and not row.is_in(release):
            if row.last:
                return f"vLLM {row.last} was the last to have it. Remove it."
            return f"It came with vLLM {row.first}. Remove it, or upgrade vLLM."
    return None
