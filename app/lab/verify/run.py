"""The two ways to verify: servers that are running, or a deployment that we start twice."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...config import Deployment
from ...config.export import with_drafter, without_drafter
from ..client.context_filter import fitting
from ..client.endpoint import Endpoint
from ..launch.fit import runs_lookup
from ..launch.launcher import Launcher
from ..workloads import Prompt
from .cases import Options, trials_for
from .collect import record, record_drafting, record_reference
from .compare import Judge
from .findings import Verification

logger = logging.getLogger(__name__)

Server = tuple[Endpoint, str]
# With the places of the prompts that were too long.
Outcome = tuple[Verification, list[str]]


async def verify_servers(
    ours: Server, theirs: Server, prompts: Sequence[Prompt], options: Options
) -> Outcome:
    fitted = await fitting(*theirs, prompts, options.requests, options.max_tokens, options.chat)
    if (counters := await ours[0].counters()) and (
        counters.lookup_active or counters.lookup_errors
    ):
        options = replace(options, lookup=True)
    trials = trials_for(fitted.prompts, options)
    expected = await record_reference(*theirs, trials)
    drafting = await record(*ours, trials, "with the drafter")
    return Judge(trials, drafting, expected, options).verification(), fitted.too_long


async def verify_deployment(
    deployment: Deployment,
    launcher: Launcher,
    logs: Path,
    prompts: Sequence[Prompt],
    options: Options,
) -> Outcome:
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
        trials = trials_for(fitted.prompts, options)
        drafting = await record_drafting(gateway, trials, auto)
    logger.info("Starting it again, without its drafter.")
    plain = without_drafter(deployment)
    async with launcher.serving(plain, logs / "reference.log", admin=False) as gateway:
        expected = await record_reference(gateway.endpoint, gateway.model, trials)
    return Judge(trials, drafting, expected, options).verification(), fitted.too_long
