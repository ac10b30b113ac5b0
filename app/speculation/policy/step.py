"""What a scheduler tells the controller about a finished step."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(slots=True)
class Step:
    """A step verifies the drafts of the step before, and drafts for the next."""

    num_decode_reqs: int
    # By draft position: how many tokens were verified, and how many accepted.
    verified: Sequence[int] = ()
    accepted: Sequence[int] = ()
    prompt_tokens: int = 0
    # Tokens that the drafter prefilled and would not have at K=0. Always 0 on a GPU.
    drafter_tokens: int = 0


class StepCorrection(NamedTuple):
    """With a lookup, `Step` has only the model's drafts. This is how the real step differed."""

    # The real step's time over that of the `Step`.
    time_ratio: float
    accepted_tokens: int
    # How many positions of the model's drafts can be graded.
    num_positions: int


def by_position(lengths: Iterable[int]) -> list[int]:
    """How many of the lengths are above 0, above 1, and so on."""
    packed = bytes(lengths)
    left, counts, length = len(packed), [], 0
    while left := left - packed.count(length):
        counts.append(left)
        length += 1
    return counts
