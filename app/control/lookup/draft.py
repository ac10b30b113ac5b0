"""What a lookup found, and the draft that was made of it. Both runners give these."""

from collections.abc import Sequence
from typing import NamedTuple

# The texts: the request's prompt and output, its prediction, and other requests' answers.
CONTEXT, PREDICTION, SHARED = TEXTS = range(3)
# A match is measured no further back than this.
LONGEST_MATCH = 32


class Match(NamedTuple):
    text: int
    # How many tokens at the context's end are also there. 0 if nothing was found.
    length: int
    # What follows them there.
    tokens: Sequence[int]


NO_MATCH = Match(CONTEXT, 0, ())


class Draft(NamedTuple):
    """The first `own` tokens of the model's draft, and then those of `tail`."""

    model: Sequence[int]
    # The lookup of the context alone. It is graded even where the draft does not use it.
    found: Match
    own: int
    tail: Match

    @property
    def tokens(self) -> list[int]:
        return [*self.model[: self.own], *self.tail.tokens]


def common_start(one: Sequence[int], other: Sequence[int]) -> int:
    count = 0
    for a, b in zip(one, other, strict=False):
        if a != b:
            break
        count += 1
    return count
