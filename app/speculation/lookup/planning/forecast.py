"""What a request's next lookup is likely to give, from the last that the scheduler has seen.

A forecast is needed because K is set before the lookup runs, and on the V2 runner so is the width.
It is kept for each *state* of a request, which is its copy level and the length of its last match.
"""

from collections.abc import Sequence
from itertools import zip_longest

from .match_acceptance import NUM_COPY_LEVELS, NUM_LENGTH_BUCKETS, copy_level, length_bucket

# The weight of the prior, and the greatest weight of old evidence, as numbers of drafts.
_PRIOR_WEIGHT, _MAX_WEIGHT = 4, 50
# Gains need more evidence, because they are observed counts and not probabilities.
_GAINS_PRIOR_WEIGHT, _GAINS_MAX_WEIGHT = 16, 300
_NUM_STATES = NUM_COPY_LEVELS * NUM_LENGTH_BUCKETS


def state_of(copy_rate: float, match_length: int) -> int:
    return copy_level(copy_rate) * NUM_LENGTH_BUCKETS + length_bucket(match_length)


class SurvivalForecast:
    """For each state of a request, the mean survival by position of the drafts that followed."""

    def __init__(self, max_width: int) -> None:
        # The prior: the longer a copy has run, the likelier it is to continue.
        strengths = [
            (level + 1) / NUM_COPY_LEVELS * (bucket + 2) / (NUM_LENGTH_BUCKETS + 1)
            for level in range(NUM_COPY_LEVELS)
            for bucket in range(NUM_LENGTH_BUCKETS)
        ]
        lengths = range(1, max_width + 1)
        self._survival = [
            [s**0.7 * (0.55 + 0.42 * s**0.5) ** n for n in lengths] for s in strengths
        ]
        self._weights = [_PRIOR_WEIGHT] * _NUM_STATES

    def observe(self, state: int, survival: Sequence[float]) -> None:
        weight = self._weights[state] = min(self._weights[state] + 1, _MAX_WEIGHT)
        pairs = zip_longest(self._survival[state], survival, fillvalue=0)
        self._survival[state] = [old + (new - old) / weight for old, new in pairs]

    def mean(self, states: Sequence[int]) -> list[float]:
        return _mean_row(self._survival, states)


class PassGains:
    """For each state of a request, the tokens that each drafter pass adds to the lookup's."""

    def __init__(self, max_k: int) -> None:
        self._max_k = max_k
        self._means = [[0.0] * max_k for _ in range(_NUM_STATES)]
        self._weights = [[0] * max_k for _ in range(_NUM_STATES)]
        # An estimate is a part from the evidence plus a share of the prior, which the caller gives.
        # A state's row has the first for each pass, followed by the second for each pass.
        self._parts = [[0.0] * max_k + [1.0] * max_k] * _NUM_STATES

    def observe(self, state: int, gains: Sequence[int]) -> None:
        means, weights = self._means[state], self._weights[state]
        for index, gain in enumerate(gains):
            weights[index] += weights[index] < _GAINS_MAX_WEIGHT
            means[index] += (gain - means[index]) / weights[index]
        priors = [_GAINS_PRIOR_WEIGHT / (weight + _GAINS_PRIOR_WEIGHT) for weight in weights]
        evidence = [mean * (1 - share) for mean, share in zip(means, priors, strict=True)]
        self._parts[state] = evidence + priors

    def mean(self, states: Sequence[int], prior: Sequence[float]) -> list[float]:
        parts = _mean_row(self._parts, states)
        by_pass = zip(parts, parts[self._max_k :], prior, strict=False)
        return [evidence + share * gain for evidence, share, gain in by_pass]


def _mean_row(rows: Sequence[list[float]], states: Sequence[int]) -> list[float]:
    if len(states) == 1:
        return rows[states[0]]
    columns = zip(*[rows[state] for state in states], strict=True)
    return [total / len(states) for total in map(sum, columns)]
