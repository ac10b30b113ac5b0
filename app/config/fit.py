"""A deployment, as the fit check needs it. That reads a few of vLLM's options without vLLM."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from drafters import releases
from drafters.fit.check import Report, check
from drafters.fit.pair import Plan
from drafters.releases import Release

from ..errors import DraftgateError, UsageError
from ..utils.text import nearest, printable
from .deployment import Deployment
from .names import engine_options
from .sources.layer import OWN_OPTIONS


def plan_of(
    deployment: Deployment, environ: Mapping[str, str], platform: str | None, release: Release
) -> Plan:
    if deployment.model is None:
        raise UsageError("No model was given. Put MODEL first, or use --config or --preset.")
    engine: dict[str, Any] = {}
    for name, value in engine_options(deployment, release):
        _set(engine, name, value)
    for name in ("attention_config", "hf_overrides"):
        engine[name] = engine[name] if isinstance(engine.get(name), dict) else {}
    engine["attention_backend"] = engine["attention_config"].get(
        "backend", engine.get("attention_backend")
    )
    if str(engine.get("hf_token")).lower() == "true":  # vLLM's word for the stored token.
        del engine["hf_token"]
    drafter = deployment.drafter
    return Plan(
        target=deployment.model,
        method=drafter.method,
        drafter=drafter.model,
        tokens=drafter.fixed_tokens,
        auto=drafter.num_speculative_tokens == "auto",
        ceiling=drafter.max_speculative_tokens,
        options=drafter.options,
        lookup=drafter.lookup,
        width=drafter.max_lookup_tokens,
        engine=engine,
        environ={**deployment.environment, **environ},
        platform=platform,
        release=release,
    )


def check_here(deployment: Deployment) -> Report:
    """The fit check, for the vLLM and the hardware of this machine."""
    return check(plan_of(deployment, os.environ, releases.installed_platform(), _release_here()))


def trusts_remote_code(deployment: Deployment) -> bool:
    options = dict(engine_options(deployment, _release_here()))
    return str(options.get("trust_remote_code", False)).lower() != "false"


def _release_here() -> Release:
    return releases.nearest_release(releases.installed_version() or "")


def refuse_misfit(report: Report) -> None:
    if report.errors:
        causes = "\n".join(printable(finding.message) for finding in report.errors)
        raise DraftgateError(f"{causes}\nIf this check is wrong, pass --skip-check.")


def refuse_near_misses(flags: Sequence[str], others: Sequence[str] = ()) -> None:
    """With no vLLM to refuse it, a misspelt flag of ours would pass for one of vLLM's."""
    names = {*OWN_OPTIONS, "config", *others} - {"log_format"}  # vLLM has --load-format.
    ours = [f"--{name.replace('_', '-')}" for name in names]
    for flag in (word.partition("=")[0] for word in flags if word.startswith("--")):
        if meant := nearest(flag.replace("_", "-"), ours, cutoff=0.82):
            raise UsageError(f"There is no flag {flag}. Did you mean {meant!r}?")


def _set(options: dict[str, Any], name: str, value: Any) -> None:
    """A dotted name is a path into a JSON option."""
    *parents, last = name.split(".")
    if isinstance(value, str) and (parents or value.lstrip().startswith("{")):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    for parent in parents:
        inner = options.get(parent)
        options[parent] = dict(inner) if isinstance(inner, dict) else {}
        options = options[parent]
    options[last] = value
