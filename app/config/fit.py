"""Run the fit check of `drafters` on a deployment. It needs no vLLM."""

import os
from collections.abc import Mapping

from drafters import releases
from drafters.fit.check import Report, check
from drafters.fit.pair import Plan
from drafters.releases import Release

from ..errors import MisfitError, UsageError
from ..utils.text import printable
from .deployment import Deployment
from .names import refuse_near_misses as refuse_near_misses
from .vllm_flags import engine_options


def plan_of(
    deployment: Deployment, environ: Mapping[str, str], platform: str | None, release: Release
) -> Plan:
    if deployment.model is None:
        raise UsageError("No model was given. Put MODEL first, or use --config or --preset.")
    engine = engine_options(deployment, release)
    for name in ("attention_config", "hf_overrides"):
        engine[name] = engine[name] if isinstance(engine.get(name), dict) else {}
    engine["attention_backend"] = engine["attention_config"].get(
        "backend", engine.get("attention_backend")
    )
    if str(engine.get("hf_token")).lower() == "true":  # To vLLM, `true` means the stored token.
        del engine["hf_token"]
    drafter = deployment.drafter
    return Plan(
        target=deployment.model,
        method=drafter.method,
        drafter=drafter.model,
        tokens=drafter.fixed_tokens,
        auto=drafter.asks_for_auto,
        ceiling=drafter.max_speculative_tokens,
        options=drafter.options,
        lookup=drafter.lookup,
        width=drafter.max_lookup_tokens,
        start=deployment.preset_tokens,
        engine=engine,
        environ={**deployment.environment, **environ},
        platform=platform,
        release=release,
    )


def check_here(deployment: Deployment) -> Report:
    """The fit check, for the vLLM and the hardware of this machine."""
    platform, release = releases.installed_platform(), releases.installed_release()
    return check(plan_of(deployment, os.environ, platform, release))


def refuse_misfit(report: Report) -> None:
    if report.errors:
        raise MisfitError("\n".join(printable(finding.message) for finding in report.errors))
