"""Kept until its callers use `plan.plan_speculation`."""

from ..messages import LookupSettings
from .plan import NoLookup as NoLookup
from .steering import LAST_LOOKUP


def plan_lookup(*_: object) -> LookupSettings | NoLookup:
    """The lookup's half of the plan that `plan_steering` has just made."""
    return LAST_LOOKUP[0]
