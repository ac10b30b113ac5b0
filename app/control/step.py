"""What passes between a scheduler and the policy."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol


class Load(Protocol):
    """The requests that are running now."""

    @property
    def batch(self) -> int: ...

    def backlog(self) -> int:
        """Tokens that a resting drafter must read before it can draft for them all."""

    def tokens_left(self) -> float:
        """The most that they may still be given, as a mean."""

    def audition_backlog(self) -> int | None:
        """The same for one request that can try the drafter out. None if there is none."""


class Choice(NamedTuple):
    tokens: int
    # At K=0: have the resting drafter guess the last tokens that one request was given.
    audition: bool = False


@dataclass(slots=True)
class Step:
    """A finished step. It verifies the drafts of the step before, and drafts for the next."""

    # Requests that were decoding.
    requests: int
    # By position, from the first: the draft tokens that were verified, and those accepted.
    verified: Sequence[int] = ()
    accepted: Sequence[int] = ()
    prompt_tokens: int = 0
    # Tokens that the drafter read, and need not have at K=0. Those just verified are not counted.
    drafter_tokens: int = 0
    ended_requests: bool = False
    # For each token of an audition, whether the drafter guessed it.
    guesses: Sequence[bool] = ()


class Departure(NamedTuple):
    """How the real step differed from a `Step` that has only the model's drafts, K tokens each."""

    # As a multiple of that step's.
    time: float
    accepted_tokens: int
    # The positions at which the model's drafts can be graded.
    positions: int


def by_position(lengths: Iterable[int]) -> list[int]:
    """How many of the lengths are above 0, above 1, and so on."""
    packed = bytes(lengths)
    left, counts, length = len(packed), [], 0
    while left := left - packed.count(length):
        counts.append(left)
        length += 1
    return counts
