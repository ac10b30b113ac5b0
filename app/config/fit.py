"""Run the fit check of `drafters` on a deployment. It needs no vLLM."""

import os

from drafters import releases
from drafters.fit.check import Fit, Report
from drafters.fit.pair import Plan
from drafters.releases import Release

from ..errors import MisfitError, UsageError
from ..utils.text import printable
from .deployment import Deployment
from .flags import engine_options
from .refused import refuse_near_misses as refuse_near_misses


def fit_of(deployment: Deployment, release: Release) -> Fit:
    return Fit(plan_of(deployment, release))


def plan_of(deployment: Deployment, release: Release) -> Plan:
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
        settings=drafter.settings,
        start_k=deployment.preset_tokens,
        options=drafter.options,
        engine=engine,
        environ={**deployment.environment, **os.environ},
        release=release,
    )


def check_here(deployment: Deployment) -> Report:
    """Run the fit check for the installed vLLM and the hardware that it was built for."""
    return fit_of(deployment, releases.installed_release()).on(releases.installed_platform())


def refuse_misfit(report: Report) -> None:
    if report.errors:
        raise MisfitError("\n".join(printable(finding.message) for finding in report.errors))
