"""The two ways to verify: servers that are running, or a deployment that we start twice."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...config import Deployment
from ...config.export import with_drafter, without_drafter
from ...workloads import Prompt
from ..client.context_filter import fitting
from ..client.endpoint import Endpoint
from ..launch.fit import runs_lookup
from ..launch.launcher import Launcher
from .cases import VerifyOptions, cases_for
from .collect import collect, collect_drafting, collect_reference, with_history
from .compare import Comparator
from .findings import Verification

logger = logging.getLogger(__name__)

# An endpoint, and the name of the model there.
ServedModel = tuple[Endpoint, str]
# The verification, and the places of the prompts that were too long.
VerifyOutcome = tuple[Verification, list[str]]


async def verify_servers(
    candidate: ServedModel,
    reference: ServedModel,
    prompts: Sequence[Prompt],
    options: VerifyOptions,
) -> VerifyOutcome:
    fitted = await fitting(*reference, prompts, options.requests, options.max_tokens, options.chat)
    if (counters := await candidate[0].counters()) and (
        counters.lookup_active or counters.lookup_errors
    ):
        options = replace(options, lookup=True)
    cases = cases_for(await with_history(*reference, fitted.prompts, options.max_tokens), options)
    expected = await collect_reference(*reference, cases)
    drafting = await collect(*candidate, cases, "with the drafter")
    return Comparator(cases, drafting, expected, options).verification(), fitted.too_long


async def verify_deployment(
    deployment: Deployment,
    launcher: Launcher,
    logs: Path,
    prompts: Sequence[Prompt],
    options: VerifyOptions,
) -> VerifyOutcome:
    """The deployment has a drafter. It starts before the reference, as it is likelier to fail."""
    auto = deployment.drafter.fixed_tokens is None
    if runs_lookup(deployment, launcher.secrets):
        # State the default, or the lookup would go off when K is pinned.
        deployment = with_drafter(deployment, lookup=deployment.drafter.lookup or "request")
        options = replace(options, lookup=True)
    logger.info("Starting the deployment. The engines' logs go to %s.", logs)
    async with launcher.serving(deployment, logs / "deployment.log", admin=auto) as gateway:
        server = gateway.endpoint, gateway.model
        fitted = await fitting(*server, prompts, options.requests, options.max_tokens, options.chat)
        cases = cases_for(await with_history(*server, fitted.prompts, options.max_tokens), options)
        drafting = await collect_drafting(gateway, cases, auto)
    logger.info("Starting it again, without its drafter.")
    plain = without_drafter(deployment)
    async with launcher.serving(plain, logs / "reference.log", admin=False) as gateway:
        expected = await collect_reference(gateway.endpoint, gateway.model, cases)
    return Comparator(cases, drafting, expected, options).verification(), fitted.too_long
