"""The acceptance that an engine would count on a text, from the drafts at each of its tokens."""

import numpy as np
from numpy.typing import NDArray

from .examples import Example


class Acceptance:
    """An engine drafts only where a step begins: after a rejection, or after a whole draft.

    Those tokens are harder than the rest, so a mean over all tokens would be too high. A draft is
    compared with the answer itself, so a token outside the draft vocabulary is a rejection, and a
    sampled answer accepts with the target's probability, as it does in vLLM.
    """

    def __init__(self, positions: int) -> None:
        # The number of drafts, and how many were accepted at each position.
        self.counts = np.zeros(1 + positions, np.int64)

    def add(self, example: Example, drafts: NDArray[np.int64]) -> None:
        """Row `t` of `drafts` is the guess at the tokens after `t`."""
        tokens, last = example.tokens, example.prompt_length  # The first token is never drafted.
        while last + 1 < len(tokens):
            following = tokens[last + 1 : last + len(self.counts)]
            accepted = int(np.cumprod(drafts[last, : len(following)] == following).sum())
            self.counts[: 1 + accepted] += 1
            last += 1 + accepted

    @property
    def by_position(self) -> list[float]:
        return [float(count / max(1, self.counts[0])) for count in self.counts[1:]]
