"""What the scheduler tells the policy about a finished step."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(slots=True)
class Step:
    """A step verifies the drafts that the step before it made, and makes drafts for the next."""

    num_decode_reqs: int
    # For each draft position, how many requests had a token verified there, and accepted there.
    verified: Sequence[int] = ()
    accepted: Sequence[int] = ()
    prompt_tokens: int = 0


class StepCorrection(NamedTuple):
    """With the lookup, a `Step` has only the drafter's tokens. The real step differed like this."""

    # The real step's time, divided by the time that the `Step` would have taken.
    time_ratio: float
    # The draft tokens that the real step accepted, from the drafter and the lookup together.
    accepted_tokens: int
    # How many of the drafter's positions the acceptance rates may be learnt from.
    num_positions: int


def by_position(lengths: Iterable[int]) -> list[int]:
    """Count the lengths that are above 0, those above 1, and so on."""
    packed = bytes(lengths)  # `bytes.count` is much faster than a loop over a large batch.
    left, counts, length = len(packed), [], 0
    while left := left - packed.count(length):
        counts.append(left)
        length += 1
    return counts
