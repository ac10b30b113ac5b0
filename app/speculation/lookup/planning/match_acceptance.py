"""How often looked-up tokens are accepted, and when a match should override the drafter.

A draft token is accepted exactly when it equals the token that the target then gives. So a lookup
is graded from the output, whether or not it was verified.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from ..draft import MAX_MATCH_LENGTH, TEXTS, Draft, Match

# Matches are put in buckets by their length. These are the shortest match in each bucket.
BUCKET_LENGTHS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, MAX_MATCH_LENGTH)
NUM_LENGTH_BUCKETS = len(BUCKET_LENGTHS)
# A request's copy rate is the share of its recent tokens that the lookup predicted. A short match
# continues far more often in a request that copies, so acceptance is learnt at three copy levels.
_COPY_LEVEL_BOUNDS = (0.3, 0.6)
NUM_COPY_LEVELS = len(_COPY_LEVEL_BOUNDS) + 1
# By copy level, the prior odds that a match continues, for each token of its length.
_PRIOR_ODDS = (0.2, 0.5, 1.1)
# The weight of a prior, and the greatest weight of old evidence, as numbers of tokens.
_PRIOR_WEIGHT, _MAX_WEIGHT = 12, 400
_INITIAL_OVERRIDE_LENGTH = 8
INITIAL_OVERRIDE_LENGTHS = (_INITIAL_OVERRIDE_LENGTH,) * len(TEXTS)
# A length that no match reaches.
NEVER = 1 << 16


def length_bucket(length: int) -> int:
    return bisect_right(BUCKET_LENGTHS, length) - 1


def copy_level(copy_rate: float) -> int:
    return bisect_right(_COPY_LEVEL_BOUNDS, copy_rate)


class RunningMeans:
    """Each starts at its prior, and becomes an exponential moving average as evidence grows."""

    def __init__(self, priors: Sequence[float]) -> None:
        self.values = list(priors)
        self._weights = [_PRIOR_WEIGHT] * len(priors)

    def observe(self, index: int, outcome: float) -> None:
        weight = self._weights[index] = min(self._weights[index] + 1, _MAX_WEIGHT)
        self.values[index] += (outcome - self.values[index]) / weight


class MatchAcceptance:
    def __init__(self, max_width: int) -> None:
        self._buckets = list(map(length_bucket, range(MAX_MATCH_LENGTH + max_width + 1)))
        # By text, copy level and length bucket: the probability that a match's next token is right.
        self.rates = [
            [RunningMeans([1 - 1 / (1 + odds * n) for n in BUCKET_LENGTHS]) for odds in _PRIOR_ODDS]
            for _ in TEXTS
        ]
        # By text and length bucket: the lookup's lead. Where it and the drafter propose different
        # tokens, that is how often the lookup is right, less how often the drafter is.
        self._leads = [
            RunningMeans([0.1 if n >= _INITIAL_OVERRIDE_LENGTH else -0.1 for n in BUCKET_LENGTHS])
            for _ in TEXTS
        ]
        # By text, the length from which a match overrides the drafter.
        self.override_lengths = list(INITIAL_OVERRIDE_LENGTHS)

    def survival(self, match: Match, level: int) -> list[float]:
        """By position, the probability that the match's tokens are accepted at least that far."""
        rates = self.rates[match.text][level].values
        buckets = self._buckets[match.length : match.length + len(match.tokens)]
        return list(accumulate(map(rates.__getitem__, buckets), mul))

    def observe(self, draft: Draft, level: int, output: Sequence[int], num_hits: int) -> None:
        """The lookup predicted the first `num_hits` tokens of the step's `output`."""
        found = draft.found
        num_graded = min(num_hits + 1, len(output), len(found.tokens))
        if not num_graded:
            return
        for position in range(num_graded):
            bucket = self._buckets[found.length + position]
            self.rates[found.text][level].observe(bucket, position < num_hits)
        agreed = draft.num_agreed
        if agreed < min(num_graded, len(draft.model)):
            lead = (agreed < num_hits) - (output[agreed] == draft.model[agreed])
            self._leads[found.text].observe(self._buckets[found.length + agreed], lead)
            self.override_lengths[found.text] = _best_threshold(self._leads[found.text].values)


def _best_threshold(leads: Sequence[float]) -> int:
    """The length that maximises the lookup's total lead over matches at least that long."""
    threshold, best_total, total = NEVER, 0.0, 0.0
    for length, lead in zip(BUCKET_LENGTHS[:0:-1], leads[:0:-1], strict=True):
        total += lead
        if total > best_total:
            threshold, best_total = length, total
    return threshold
