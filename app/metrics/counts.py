"""What happened over some engine steps, and the ratios that follow from it."""

import math
from dataclasses import dataclass, field


def ratio(part: float, whole: float) -> float:
    """NaN with no data: 0 would read as a drafter that has collapsed."""
    return part / whole if whole else math.nan


@dataclass(slots=True)
class Counts:
    # Counted once for each request in a step. A request's first token belongs to its prefill.
    decode_steps: int = 0
    decode_tokens: int = 0
    drafts: int = 0
    verified_tokens: int = 0
    accepted_tokens: int = 0
    verified_by_position: list[int] = field(default_factory=list)
    accepted_by_position: list[int] = field(default_factory=list)
    # For the steps whose speed-up is known: the time they took, and would have taken at K=0.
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
