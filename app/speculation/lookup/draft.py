"""What a lookup found, and the draft that was made of it. The same on both runners."""

from collections.abc import Sequence
from typing import NamedTuple

# The texts: the request's prompt and output, its prediction, and other requests' answers.
CONTEXT, PREDICTION, SHARED = TEXTS = range(3)
# A match is measured no further back than this.
MAX_MATCH_LENGTH = 32


class Match(NamedTuple):
    text: int
    # How many tokens at the context's end are also in that text. 0 if nothing was found.
    length: int
    # The tokens that follow the match in that text.
    tokens: Sequence[int]


NO_MATCH = Match(CONTEXT, 0, ())


class Draft(NamedTuple):
    """The first `num_kept` tokens of the model's draft, and then those of `tail`."""

    model: Sequence[int]
    # The match for the context without the model's draft. It is graded even if `tail` is another.
    found: Match
    num_kept: int
    tail: Match

    @property
    def tokens(self) -> list[int]:
        return [*self.model[: self.num_kept], *self.tail.tokens]


def common_prefix_length(one: Sequence[int], other: Sequence[int]) -> int:
    count, shorter = 0, min(len(one), len(other))
    while count < shorter and one[count] == other[count]:
        count += 1
    return count
