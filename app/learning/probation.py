"""Judge newly promoted weights by what the engine accepts of them."""

import math
from collections import deque

# A running total of the drafter's verified drafts, and of those whose first token was accepted.
Totals = tuple[int, int]

# The drafts before a promotion are compared with at most about this many after it.
_DRAFTS = 5000
_MIN_DRAFTS = 100
# The drafts of one answer are far from independent, so this many count as one trial.
_DRAFTS_PER_TRIAL = 10
_SIGMAS = 2.5


class Probation:
    def __init__(self) -> None:
        # The totals that were seen for the serving weights, oldest first.
        self._seen: deque[Totals] = deque([(0, 0)])
        self._before: Totals | None = None

    def restart(self, totals: Totals, on_probation: bool) -> None:
        """Call this when the weights have changed."""
        self._before = self._recent() if on_probation else None
        self._seen = deque([totals])

    def has_failed(self, totals: Totals) -> bool:
        """Call this regularly. It is true if acceptance has clearly fallen since a promotion."""
        if totals != self._seen[-1]:
            self._seen.append(totals)
        while len(self._seen) > 2 and totals[0] - self._seen[1][0] >= _DRAFTS:
            self._seen.popleft()
        before, after = self._before, self._recent()
        if before is None or min(before[0], after[0]) < _MIN_DRAFTS:
            return False
        if after[0] >= _DRAFTS:
            self._before = None
        pooled = (before[1] + after[1]) / (before[0] + after[0])
        variance = pooled * (1 - pooled) * _DRAFTS_PER_TRIAL * (1 / before[0] + 1 / after[0])
        return before[1] / before[0] - after[1] / after[0] > _SIGMAS * math.sqrt(variance)

    def _recent(self) -> Totals:
        first, last = self._seen[0], self._seen[-1]
        return last[0] - first[0], last[1] - first[1]
