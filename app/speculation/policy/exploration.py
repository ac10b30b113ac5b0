"""Which other K to try for a few steps, and when the engine can afford it.

`best` is always the index of the current K in the K values, so 0 means that nothing is drafted.
"""

import math
from collections import Counter
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

from .throughput import ThroughputModel, ThroughputTable

# An exploration takes this many steps, since its first still verifies the drafts of the old K.
_NUM_STEPS = 4
_COOLDOWN_STEPS = 6
# Weighing every K is the slowest thing here, so a search that finds nothing skips the next ones.
_SKIPPED_SEARCHES = 2
# The least expected gain in log throughput that is worth exploring.
_MIN_GAIN = 0.0005
# A K with few timed steps is tried outside the budget, if it should pay back within so many steps.
_FEW_TIMED_STEPS, PAYBACK_STEPS = 9, 50
# K=0 is timed again once the relative error of the speed-up estimate reaches this.
_MAX_BASELINE_ERROR = 0.035
# At a new context length it is timed at once, outside the budget. The steps may all be prefill, so
# that is tried up to this many times.
_MAX_CONTEXT_TRIES = 16
_NORMAL = NormalDist()


@dataclass
class ExplorationBudget:
    """A token bucket of seconds that exploration may lose. It fills by a share of engine time."""

    share: float
    # These two are in units of one step's time.
    capacity_steps: float
    initial_steps: float
    seconds: float | None = None
    # The capacity grows to the last cost that was refused, which could otherwise never be paid.
    refused_cost: float = 0

    def refill(self, engine_seconds: float, step_seconds: float) -> None:
        if self.seconds is None:
            self.seconds = self.initial_steps * step_seconds
        capacity = max(self.capacity_steps * step_seconds, self.refused_cost)
        self.seconds = min(self.seconds + self.share * engine_seconds, capacity)

    def spend(self, cost: float) -> bool:
        if self.seconds is None or self.seconds < cost:
            self.refused_cost = cost
            return False
        self.seconds, self.refused_cost = self.seconds - cost, 0
        return True

    def refund(self, cost: float) -> None:
        self.seconds = (self.seconds or 0) + cost


@dataclass
class Exploration:
    """A few steps at a K that is not thought to be the best."""

    k: int
    steps_left: int
    budget: ExplorationBudget
    # The seconds that it is expected to lose.
    cost: float
    # A sentence for the operator.
    reason: str

    def if_paid(self) -> Self | None:
        """Take its cost from its budget. The result is None if the budget has too little."""
        return self if self.budget.spend(self.cost) else None


class Explorer:
    # At K=0, acceptance is sampled after this many steps without a draft.
    _sample_period = 24

    def __init__(self, model: ThroughputModel) -> None:
        self.model = model
        # This budget tries K values that may be faster.
        self._search = ExplorationBudget(share=0.006, capacity_steps=8, initial_steps=8)
        # This one times K=0 while the engine drafts, and samples acceptance while it does not.
        self._monitor = ExplorationBudget(share=0.01, capacity_steps=3, initial_steps=3)
        self._last: Exploration | None = None
        self._steps_since_last = 0
        self._cooldown, self._searches_to_skip = _COOLDOWN_STEPS, 0
        self._acceptance_before = math.inf
        self._tries_by_context: Counter[int] = Counter()

    @property
    def awaits_result(self) -> bool:
        """Whether the last exploration's steps may still be in flight."""
        return self._steps_since_last < 3

    def advance(self, num_steps: int, engine_seconds: float, step_seconds: float) -> None:
        self._cooldown -= num_steps
        self._steps_since_last += num_steps
        self._search.refill(engine_seconds, step_seconds)
        self._monitor.refill(engine_seconds, step_seconds)

    def restart(self, new_k: int | None = None) -> None:
        """Call this when K or the bucket changes. An exploration that found `new_k` is refunded."""
        if self._last is not None and self._last.k == new_k:
            self._last.budget.refund(self._last.cost)
        self._last, self._cooldown, self._searches_to_skip = None, _COOLDOWN_STEPS, 0

    def next(self, table: ThroughputTable, best: int) -> Exploration | None:
        """The exploration to start now, if any."""
        acceptance = self.model.acceptance.rates[0]
        if not best and self._last is not None and acceptance > self._acceptance_before + 0.05:
            # The last sample raised the estimate, so the workload may have changed: sample again.
            self._acceptance_before, self._steps_since_last = acceptance, 0
            return self._sample_acceptance(table, again=True)
        if best and (first := self._time_new_context()):
            return first
        if self._cooldown > 0:
            return None
        self._cooldown = _COOLDOWN_STEPS
        chosen = self._time_baseline(table, best) if best else self._sample_acceptance(table)
        if chosen is None and self._searches_to_skip:
            self._searches_to_skip -= 1
        elif chosen is None:
            chosen = self._search_faster(table, best)
            self._searches_to_skip = 0 if chosen else _SKIPPED_SEARCHES
        if chosen is not None:
            self._steps_since_last = 0
            self._last, self._acceptance_before = chosen, math.inf if best else acceptance
        return chosen

    def _search_faster(self, table: ThroughputTable, best: int) -> Exploration | None:
        return self._try_most_promising(table, best, _MIN_GAIN, PAYBACK_STEPS, extra_cost=0)

    def _try_most_promising(
        self, table: ThroughputTable, best: int, min_gain: float, payback: float, extra_cost: float
    ) -> Exploration | None:
        """Try the K with the highest expected improvement for its cost."""
        k_values, acceptance = self.model.k_values, self.model.acceptance
        times, _, seconds, throughput = table
        candidates = []
        for index, k in enumerate(k_values):
            gain = math.log(throughput[index] / throughput[best])
            # A few steps remove most of the variance in time, but little of that in acceptance.
            variance = times.log_ratio_variance(index, best)
            variance += acceptance.log_ratio_variance(k, k_values[best]) / 2
            sigma = math.sqrt(variance)
            if sigma and (improvement := _expected_improvement(gain, sigma)) > min_gain:
                cost = _cost(table, index, best, sigma) + extra_cost
                candidates.append((improvement / (cost + seconds[best]), index, cost, improvement))
        if not candidates:
            return None
        _, index, cost, improvement = max(candidates)
        pays_back = improvement * payback * seconds[best] > cost
        if pays_back and times.timed_steps[index] < _FEW_TIMED_STEPS:
            cost = 0
        reason = f"K={k_values[index]} is being tried, because it may be faster."
        return Exploration(k_values[index], _NUM_STEPS, self._search, cost, reason).if_paid()

    def _time_new_context(self) -> Exploration | None:
        """A long context can slow the drafter far more than the target, and only K=0 shows that."""
        times, tries = self.model.step_time, self._tries_by_context
        if tries[times.context] >= _MAX_CONTEXT_TRIES or not times.is_context_untimed():
            return None
        tries[times.context] += 1
        reason = "K=0 is being tried, because the contexts have a new length."
        return Exploration(0, _NUM_STEPS, self._monitor, 0, reason)

    def _time_baseline(self, table: ThroughputTable, best: int) -> Exploration | None:
        sigma = math.sqrt(table.times.log_ratio_variance(0, best))
        if sigma < _MAX_BASELINE_ERROR and table.times.timed_steps[0]:
            return None
        cost = _cost(table, 0, best, sigma)
        reason = "K=0 is being tried, because the speed-up estimate needs its step time."
        return Exploration(0, _NUM_STEPS, self._monitor, cost, reason).if_paid()

    def _sample_acceptance(self, table: ThroughputTable, again: bool = False) -> Exploration | None:
        if not again and self.model.acceptance.unobserved_steps < self._sample_period:
            return None
        by_k = zip(self.model.k_values, table.seconds, strict=True)
        if all((k + 1) * table.seconds[0] <= seconds for k, seconds in by_k):
            return None  # Even a drafter that is always right would lose.
        return self._start_sample(table, again)

    def _start_sample(self, table: ThroughputTable, again: bool) -> Exploration | None:
        """Acceptance is sampled in one step at the lowest K above 0."""
        k, throughput = self.model.k_values[1], table.throughput
        cost = table.seconds[1] * max(0.02, 1 - throughput[1] / throughput[0])
        if again and max(throughput[1:]) > 0.95 * throughput[0]:
            self._monitor.refund(cost)  # The last sample showed that drafting is close to paying.
        reason = f"K={k} is being tried, because the acceptance rate may have changed."
        return Exploration(k, 1, self._monitor, cost, reason).if_paid()


def _cost(table: ThroughputTable, index: int, best: int, sigma: float) -> float:
    """The seconds that exploring `index` is expected to lose, with a margin for uncertainty."""
    loss = max(0, 1 - table.throughput[index] / table.throughput[best]) + sigma / 3
    return _NUM_STEPS * table.seconds[index] * loss


def _expected_improvement(gain: float, sigma: float) -> float:
    """E[max(0, X)] for X ~ N(gain, sigma²), since a K that turns out slower is not kept."""
    return gain * _NORMAL.cdf(gain / sigma) + sigma * _NORMAL.pdf(gain / sigma)
