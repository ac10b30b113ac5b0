"""What an engine core tells the front end about K and the lookup. The counts are running totals.

These are typed dictionaries, because vLLM's utility RPC returns only plain values.
"""

from typing import NotRequired, TypedDict


class LookupCounters(TypedDict):
    active: bool
    # Why the lookup is on or off, as a sentence for the admin route.
    reason: str
    errors: int
    # Draft tokens, by their source.
    drafted: dict[str, int]
    accepted: dict[str, int]
    spared_steps: int


class EngineCounters(TypedDict):
    num_spec_tokens: int
    auto: bool
    # How many steps ran at each K.
    steps: list[int]
    errors: int
    # The drafter's own drafts that were verified, and those whose first token was accepted.
    first_tokens: list[int]
    # The time of the steps that the speed-up estimate covers, and their estimated time at K=0.
    seconds: float
    seconds_at_zero: float
    # The time of all steps.
    busy_seconds: float
    lookup: NotRequired[LookupCounters]
