"""What the next lookup is likely to give, from the last one that the scheduler knows of.

The drafter's depth is set before the lookup runs, and on the V2 runner the width is too.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from .rates import BANDS, HABITS

# In drafts: what the first guess is worth, and the most that old evidence is.
_FIRST_WEIGHT, _MAX_WEIGHT = 4, 50
# The same for gains, which are outcomes, not chances, and so vary more.
_GUESSED_GAINS, _MAX_GAINS = 16, 300


def state_of(habit: int, band: int) -> int:
    return habit * BANDS + band


class Outlook:
    """For each state of a request, the mean survival by position of the drafts that followed."""

    def __init__(self, width: int) -> None:
        positions = np.arange(width)
        # Until there is evidence, a copy is the likelier to go on the longer it has run.
        self._survival = np.array(
            [
                (strength := (habit + 1) / HABITS * (band + 2) / (BANDS + 1)) ** 0.7
                * (0.55 + 0.42 * strength**0.5) ** (positions + 1)
                for habit in range(HABITS)
                for band in range(BANDS)
            ]
        )
        self._weights = [_FIRST_WEIGHT] * len(self._survival)

    def observe(self, state: int, survival: np.ndarray) -> None:
        weight = self._weights[state] = min(self._weights[state] + 1, _MAX_WEIGHT)
        row = self._survival[state]
        row *= 1 - 1 / weight
        row[: len(survival)] += survival / weight

    def mean(self, states: Iterable[int]) -> np.ndarray:
        rows, shares = _shares(states)
        mean: np.ndarray = shares @ self._survival[rows]
        return mean


class Gains:
    """By a request's state, the tokens that each pass of the drafter adds to the lookup's."""

    def __init__(self, depth: int) -> None:
        self._means = np.zeros((HABITS * BANDS, depth))
        self._weights = np.zeros_like(self._means)

    def observe(self, state: int, gains: Sequence[int]) -> None:
        means, weights = self._means[state, : len(gains)], self._weights[state, : len(gains)]
        np.minimum(weights + 1, _MAX_GAINS, out=weights)
        means += (gains - means) / weights

    def mean(self, states: Iterable[int], guess: np.ndarray) -> np.ndarray:
        rows, shares = _shares(states)
        weights = self._weights[rows]
        gains = (self._means[rows] * weights + guess * _GUESSED_GAINS) / (weights + _GUESSED_GAINS)
        mean: np.ndarray = shares @ gains
        return mean


def _shares(states: Iterable[int]) -> tuple[list[int], np.ndarray]:
    counts = Counter(states)
    return list(counts), np.fromiter(counts.values(), float) / counts.total()
