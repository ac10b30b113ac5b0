"""What a request's next lookup is likely to give, from the last that the scheduler has seen.

A forecast is needed because the drafter's depth is set before the lookup runs, and on the V2 runner
so is the width. It is kept by the request's state: its copy level and the length of its last match.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from .match_acceptance import NUM_COPY_LEVELS, NUM_LENGTH_BUCKETS

# In drafts: the weight of the prior, and the greatest weight of old evidence.
_PRIOR_WEIGHT, _MAX_WEIGHT = 4, 50
# The same for gains. They are observed counts and not probabilities, so they vary more.
_GAINS_PRIOR_WEIGHT, _GAINS_MAX_WEIGHT = 16, 300


def state_of(level: int, bucket: int) -> int:
    return level * NUM_LENGTH_BUCKETS + bucket


class SurvivalForecast:
    """For each state of a request, the mean survival by position of the drafts that followed."""

    def __init__(self, width: int) -> None:
        # The prior: the longer a copy has run, the likelier it is to continue.
        strengths = [
            (level + 1) / NUM_COPY_LEVELS * (bucket + 2) / (NUM_LENGTH_BUCKETS + 1)
            for level in range(NUM_COPY_LEVELS)
            for bucket in range(NUM_LENGTH_BUCKETS)
        ]
        lengths = np.arange(width) + 1
        self._survival = np.array([s**0.7 * (0.55 + 0.42 * s**0.5) ** lengths for s in strengths])
        self._weights = [_PRIOR_WEIGHT] * len(self._survival)

    def observe(self, state: int, survival: np.ndarray) -> None:
        weight = self._weights[state] = min(self._weights[state] + 1, _MAX_WEIGHT)
        row = self._survival[state]
        row *= 1 - 1 / weight
        row[: len(survival)] += survival / weight

    def mean(self, states: Iterable[int]) -> np.ndarray:
        rows, shares = _shares(states)
        mean: np.ndarray = shares @ self._survival[rows]
        return mean


class PassGains:
    """For each state of a request, the tokens that each drafter pass adds to the lookup's."""

    def __init__(self, depth: int) -> None:
        self._means = np.zeros((NUM_COPY_LEVELS * NUM_LENGTH_BUCKETS, depth))
        self._weights = np.zeros_like(self._means)

    def observe(self, state: int, gains: Sequence[int]) -> None:
        means, weights = self._means[state, : len(gains)], self._weights[state, : len(gains)]
        np.minimum(weights + 1, _GAINS_MAX_WEIGHT, out=weights)
        means += (gains - means) / weights

    def mean(self, states: Iterable[int], prior: np.ndarray) -> np.ndarray:
        rows, shares = _shares(states)
        weights = self._weights[rows]
        total = self._means[rows] * weights + prior * _GAINS_PRIOR_WEIGHT
        mean: np.ndarray = shares @ (total / (weights + _GAINS_PRIOR_WEIGHT))
        return mean


def _shares(states: Iterable[int]) -> tuple[list[int], np.ndarray]:
    counts = Counter(states)
    return list(counts), np.fromiter(counts.values(), float) / counts.total()
