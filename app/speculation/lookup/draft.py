"""What the lookup found, and the draft that was made of it. Both runners use these types."""

from collections.abc import Sequence
from typing import NamedTuple

# The lookup searches three texts: the request's prompt and output so far, the `prediction` that its
# client sent, and the finished answers of other requests.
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
    """The first `num_kept` of the drafter's tokens, followed by the tokens of `tail`."""

    # The drafter's own draft.
    model: Sequence[int]
    # The match for the context alone. `tail` is the rest of it, or a match that continues `model`.
    found: Match
    num_kept: int
    tail: Match

    @property
    def tokens(self) -> list[int]:
        return [*self.model[: self.num_kept], *self.tail.tokens]

    @property
    def num_agreed(self) -> int:
        """How many tokens the drafter's draft and `found` begin with in common."""
        return common_prefix_length(self.model, self.found.tokens)


def common_prefix_length(one: Sequence[int], other: Sequence[int]) -> int:
    count, shorter = 0, min(len(one), len(other))
    while count < shorter and one[count] == other[count]:
        count += 1
    return count
