"""Kept until its callers use `plan.plan_speculation`."""

from collections.abc import Sequence

from vllm.config import VllmConfig

from ...config import Deployment
from ...config.fallback import Default
from ..messages import LookupSettings
from .drafter import RunningDrafter
from .plan import NoLookup, plan_speculation
from .plan import Steered as Steered
from .plan import Unsteered as Unsteered

LAST_LOOKUP: list[LookupSettings | NoLookup] = []


def plan_steering(
    deployment: Deployment,
    config: VllmConfig,
    running: RunningDrafter,
    admin: bool,
    dropped: Sequence[Default],
) -> Steered | Unsteered:
    steering, lookup = plan_speculation(deployment, config, running, admin, dropped)
    LAST_LOOKUP[:] = [lookup]
    return steering
