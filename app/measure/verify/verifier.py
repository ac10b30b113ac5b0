"""The two ways to verify: two servers that are running, or a deployment that we start twice."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...config import Deployment
from ...config.export import without_drafter
from ...workloads import Prompt
from ..client.endpoint import Endpoint
from ..launch.fit import runs_lookup
from ..launch.launcher import Launcher
from .cases import VerifyOptions
from .collect import collect, collect_drafting, collect_reference, prepare_cases, with_stated_lookup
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
    counters = await candidate[0].counters()
    if counters and (counters.lookup_active or counters.lookup_errors):
        options = replace(options, lookup=True)
    cases, too_long = await prepare_cases(*reference, prompts, options)
    expected = await collect_reference(*reference, cases)
    actual = await collect(*candidate, cases, "with the drafter")
    return Comparator(cases, actual, expected, options).verification(), too_long


async def verify_deployment(
    deployment: Deployment,
    launcher: Launcher,
    logs: Path,
    prompts: Sequence[Prompt],
    options: VerifyOptions,
) -> VerifyOutcome:
    """The deployment starts before the reference, because it is the likelier one to fail."""
    auto = deployment.drafter.fixed_tokens is None
    if runs_lookup(deployment, launcher.secrets):
        deployment, options = with_stated_lookup(deployment), replace(options, lookup=True)
    logger.info("Starting the deployment. The engines' logs go to %s.", logs)
    async with launcher.serving(deployment, logs / "deployment.log", admin=auto) as gateway:
        cases, too_long = await prepare_cases(gateway.endpoint, gateway.model, prompts, options)
        actual = await collect_drafting(gateway, cases, auto)
    logger.info("Starting it again, without its drafter.")
    plain = without_drafter(deployment)
    async with launcher.serving(plain, logs / "reference.log", admin=False) as gateway:
        expected = await collect_reference(gateway.endpoint, gateway.model, cases)
    return Comparator(cases, actual, expected, options).verification(), too_long
