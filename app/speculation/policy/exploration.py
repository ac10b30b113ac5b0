"""Which other K to try, and when the engine can afford it."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

from .throughput import ThroughputModel, ThroughputTable

# The first step at another K still verifies the old drafts and cannot be timed, so it takes a few.
_NUM_STEPS = 4
_COOLDOWN_STEPS = 6
# Weighing every K is the slowest thing here, so a search that finds nothing skips the next ones.
_SKIPPED_SEARCHES = 2
# A K with fewer timed steps is tried outside the budget, if that is expected to pay back.
_FEW_TIMED_STEPS = 9
# K=0 is timed again once the relative error of the speed-up reaches this.
_MAX_BASELINE_ERROR = 0.035
_NORMAL = NormalDist()


@dataclass
class ExplorationBudget:
    """A token bucket of seconds that exploration may lose. It fills by a share of engine time."""

    share: float
    # Both in units of one step's time.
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

    num_spec_tokens: int
    steps_left: int
    reason: str
    budget: ExplorationBudget
    cost: float

    @property
    def subject(self) -> str:
        return f"K={self.num_spec_tokens}"


class SearchTerms(NamedTuple):
    # The least expected gain in log throughput that is worth exploring.
    min_gain: float = 0.0005
    payback_steps: float = 50
    # The seconds that it costs to leave the current K at all.
    switch_cost: float = 0


class Explorer:
    """Spends two budgets. `_search`, 0.6% of engine time, tries values of K that may be faster.

    `_monitor`, 1%, times K=0 while the engine drafts, and samples acceptance while it does not.
    """

    # At K=0, acceptance is sampled after this many steps without a draft.
    _sample_period = 24

    def __init__(self, model: ThroughputModel) -> None:
        self.model = model
        self._search = ExplorationBudget(share=0.006, capacity_steps=8, initial_steps=8)
        self._monitor = ExplorationBudget(share=0.01, capacity_steps=3, initial_steps=3)
        self._last: Exploration | None = None
        self._cooldown, self._searches_to_skip = _COOLDOWN_STEPS, 0
        self._acceptance_before = math.inf
        self._steps_since_last = 0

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
        """K or the bucket has changed. An exploration that found the new K has cost nothing."""
        if self._last is not None and self._last.num_spec_tokens == new_k:
            self._last.budget.refund(self._last.cost)
        self._last, self._cooldown, self._searches_to_skip = None, _COOLDOWN_STEPS, 0

    def next(self, table: ThroughputTable, best: int) -> Exploration | None:
        """`best` is the index of the current K, so 0 means that the engine is not drafting."""
        acceptance = self.model.acceptance.rates[0]
        if not best and self._last is not None and acceptance > self._acceptance_before + 0.05:
            # The last sample raised the estimate, so the workload may have changed: sample again.
            self._acceptance_before, self._steps_since_last = acceptance, 0
            return self._sample_acceptance(table, again=True)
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
        """Try the K with the highest expected improvement for its cost."""
        choices, acceptance = self.model.choices, self.model.acceptance
        times, _, seconds, rates = table
        terms, candidates = self._search_terms(table, best), []
        for index, k in enumerate(choices):
            gain = math.log(rates[index] / rates[best])
            # A few steps remove most of the variance in time, but little of that in acceptance.
            variance = times.log_ratio_variance(index, best)
            variance += acceptance.log_ratio_variance(k, choices[best]) / 2
            sigma = math.sqrt(variance)
            if sigma and (improvement := _expected_improvement(gain, sigma)) > terms.min_gain:
                cost = _cost(table, index, best, sigma) + terms.switch_cost
                candidates.append((improvement / (cost + seconds[best]), index, cost, improvement))
        if not candidates:
            return None
        _, index, cost, improvement = max(candidates)
        pays_back = improvement * terms.payback_steps * seconds[best] > cost
        if pays_back and times.timed_steps[index] < _FEW_TIMED_STEPS:
            cost = 0
        reason = "it may be faster"
        return _paid(Exploration(choices[index], _NUM_STEPS, reason, self._search, cost))

    def _search_terms(self, table: ThroughputTable, best: int) -> SearchTerms:
        return SearchTerms()

    def _time_baseline(self, table: ThroughputTable, best: int) -> Exploration | None:
        sigma = math.sqrt(table.times.log_ratio_variance(0, best))
        if sigma < _MAX_BASELINE_ERROR and table.times.timed_steps[0]:
            return None
        cost = _cost(table, 0, best, sigma)
        return _paid(Exploration(0, _NUM_STEPS, "the speed-up needs its time", self._monitor, cost))

    def _sample_acceptance(self, table: ThroughputTable, again: bool = False) -> Exploration | None:
        if not again and self.model.acceptance.unobserved_steps < self._sample_period:
            return None
        by_k = zip(self.model.choices, table.seconds, strict=True)
        if all((k + 1) * table.seconds[0] <= seconds for k, seconds in by_k):
            return None  # Even a drafter that is always right would lose.
        sample = self._acceptance_sample(table, again, "the text may have changed")
        return sample and _paid(sample)

    def _acceptance_sample(
        self, table: ThroughputTable, again: bool, reason: str
    ) -> Exploration | None:
        """One step at the lowest K above 0."""
        rates = table.rates
        cost = table.seconds[1] * max(0.02, 1 - rates[1] / rates[0])
        if again and max(rates[1:]) > 0.95 * rates[0]:  # The last sample has paid for itself.
            self._monitor.refund(cost)
        return Exploration(self.model.choices[1], 1, reason, self._monitor, cost)


def _cost(table: ThroughputTable, index: int, best: int, sigma: float) -> float:
    """The seconds that exploring `index` is expected to lose, with a margin for uncertainty."""
    loss = max(0, 1 - table.rates[index] / table.rates[best]) + sigma / 3
    return _NUM_STEPS * table.seconds[index] * loss


def _expected_improvement(gain: float, sigma: float) -> float:
    """E[max(0, X)] for X ~ N(gain, sigma²), since a K that turns out slower is not kept."""
    return gain * _NORMAL.cdf(gain / sigma) + sigma * _NORMAL.pdf(gain / sigma)


def _paid(exploration: Exploration) -> Exploration | None:
    return exploration if exploration.budget.spend(exploration.cost) else None
