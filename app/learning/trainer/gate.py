"""Whether a candidate is clearly better than the serving weights, on the same fresh examples.

Each table has a row of `Example.count_accepted` for each example: its number of drafts, and then
how many of those were accepted at each position.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]

_RESAMPLES = 2000
# With fewer examples than this, nothing can be said of one team.
_MIN_TEAM_EXAMPLES = 4


def acceptance_length(counts: Counts) -> float:
    return float(counts.sum() / counts[:, 0].sum())


def passes(candidate: Counts, serving: Counts, teams: Sequence[int], min_gain: float) -> bool:
    """The gain's lower bound must be above `min_gain`, and no team may clearly lose."""
    for team in set(teams):
        own = np.equal(teams, team)
        if own.sum() >= _MIN_TEAM_EXAMPLES and _interval(candidate[own], serving[own])[1] < 1:
            return False
    return _interval(candidate, serving)[0] > 1 + min_gain


def _interval(candidate: Counts, serving: Counts) -> tuple[float, float]:
    """The 95% interval of the ratio of the acceptance lengths, by a paired bootstrap."""
    picks = np.random.default_rng(0).integers(len(serving), size=(_RESAMPLES, len(serving)))
    new, old = (one.sum(1)[picks].sum(1) / one[picks, 0].sum(1) for one in (candidate, serving))
    low, high = np.quantile(new / old, [0.025, 0.975])
    return float(low), float(high)
