"""Counts of steps and draft tokens, and the ratios that follow from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..engine_counters import LookupCounters

SOURCES = ("model", "lookup", "prediction")


def ratio(part: float, whole: float) -> float:
    """With no data this is NaN, because 0 would look like a drafter that has stopped working."""
    return part / whole if whole else math.nan


@dataclass(slots=True)
class Counts:
    # A step counts once for each request in it. A request's first token belongs to its prefill.
    decode_steps: int = 0
    decode_tokens: int = 0
    drafts: int = 0
    verified_tokens: int = 0
    accepted_tokens: int = 0
    verified_by_position: list[int] = field(default_factory=list)
    accepted_by_position: list[int] = field(default_factory=list)
    # For the steps whose speed-up is known: their time, and what it would have been at K=0.
    seconds: float = 0
    baseline_seconds: float = 0

    def add(self, other: "Counts") -> None:
        self.decode_steps += other.decode_steps
        self.decode_tokens += other.decode_tokens
        self.drafts += other.drafts
        self.verified_tokens += other.verified_tokens
        self.accepted_tokens += other.accepted_tokens
        self.seconds += other.seconds
        self.baseline_seconds += other.baseline_seconds
        _add_by_position(self.verified_by_position, other.verified_by_position)
        _add_by_position(self.accepted_by_position, other.accepted_by_position)

    @property
    def acceptance_rate(self) -> float:
        return ratio(self.accepted_tokens, self.verified_tokens)

    @property
    def tokens_per_step(self) -> float:
        return ratio(self.decode_tokens, self.decode_steps)

    @property
    def mean_accepted_length(self) -> float:
        return 1 + ratio(self.accepted_tokens, self.drafts)

    @property
    def speedup(self) -> float:
        return ratio(self.baseline_seconds, self.seconds)

    @property
    def position_acceptance_rates(self) -> list[float]:
        return list(map(ratio, self.accepted_by_position, self.verified_by_position))


def _add_by_position(total: list[int], more: list[int]) -> None:
    total.extend([0] * (len(more) - len(total)))
    for position, count in enumerate(more):
        total[position] += count


def by_source(model: int = 0) -> dict[str, int]:
    return dict.fromkeys(SOURCES, 0) | {"model": model}


@dataclass(frozen=True)
class Sources:
    """Where draft tokens came from, and whether the lookup is on."""

    active: bool = False
    errors: int = 0
    drafted: dict[str, int] = field(default_factory=by_source)
    accepted: dict[str, int] = field(default_factory=by_source)
    # Steps in which the lookup drafted and the drafter did not.
    spared_steps: int = 0

    @classmethod
    def summed(cls, engines: Sequence[LookupCounters]) -> "Sources":
        """Add up the counters of the engine cores."""
        return cls(
            active=all(engine["active"] for engine in engines),
            errors=sum(engine["errors"] for engine in engines),
            drafted={s: sum(engine["drafted"][s] for engine in engines) for s in SOURCES},
            accepted={s: sum(engine["accepted"][s] for engine in engines) for s in SOURCES},
            spared_steps=sum(engine["spared_steps"] for engine in engines),
        )
