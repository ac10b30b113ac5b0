"""The policy for a draft model that is skipped at K=0, even for prompts.

Before the drafter resumes, its KV cache must be backfilled with the tokens that it missed. That
makes leaving K=0 expensive, so acceptance is sampled with shadow drafts instead: the drafter
predicts the last tokens of one request's answer, and nothing is verified.
"""

from collections.abc import Sequence
from typing import Protocol

from ...speculation.policy.exploration import PAYBACK_STEPS, Exploration, Explorer
from ...speculation.policy.policy import Policy
from ...speculation.policy.step import Step
from ...speculation.policy.throughput import ThroughputTable
from .drafter_prefill import DRAFTER_TOKEN, SkippingStep, SkippingThroughputModel

# The drafter resumes once its backfill should pay back within this many steps, plus those already
# spent waiting. It resumes in any case after the longest wait.
_PAYBACK_STEPS, _MAX_WAIT_STEPS = 10, 50
# The least expected gain in log throughput that is worth an exploration with a backfill.
_MIN_GAIN_TO_RESUME = 0.003


class SkippedDrafter(Protocol):
    def backfill_tokens(self) -> int:
        """The tokens that the drafter must prefill before it can draft for all running requests."""

    def mean_remaining_tokens(self) -> float:
        """How far the running requests are from their `max_tokens`."""

    def shadow_draft_tokens(self) -> int | None:
        """The tokens that a shadow draft would prefill, or None if no answer is long enough."""

    def request_shadow_draft(self) -> None:
        """Make a shadow draft in the step that is being scheduled."""


class ShadowDraft(Exploration):
    """One step at K=0 in which the drafter makes a shadow draft."""


class SkippingExplorer(Explorer):
    _sample_period = 48

    def __init__(self, k_values: Sequence[int], drafter: SkippedDrafter) -> None:
        super().__init__(SkippingThroughputModel(k_values))
        self._drafter = drafter
        self._monitor.initial_steps = 0.5  # The engine starts at K=0, so that is timed for free.

    def settle_shadow_draft(self, overhead_seconds: float) -> None:
        """A shadow draft's cost is only a guess, so refund what it turned out not to need."""
        if isinstance(last := self._last, ShadowDraft):
            last.budget.refund(max(0, last.cost - max(0, overhead_seconds)))
            last.cost = 0

    def _search_faster(self, table: ThroughputTable, best: int) -> Exploration | None:
        if best or not (cost := _backfill_seconds(table, self._drafter)):
            return super()._search_faster(table, best)
        # A backfill is of use only until the running requests finish.
        steps = min(PAYBACK_STEPS, self._drafter.mean_remaining_tokens())
        return self._try_most_promising(table, best, _MIN_GAIN_TO_RESUME, steps, cost)

    def _start_sample(self, table: ThroughputTable, again: bool) -> Exploration | None:
        if again or (num_tokens := self._drafter.shadow_draft_tokens()) is None:
            return None
        # One pass of the drafter costs less than a draft for one request would add to a step.
        one_pass = (table.seconds[1] - table.seconds[0]) / table.batch
        cost = table.times.state[DRAFTER_TOKEN] * num_tokens + max(0, one_pass)
        reason = "The drafter is being tried, because the acceptance rate may have changed."
        return ShadowDraft(0, 1, self._monitor, cost, reason).if_paid()


class SkippingPolicy(Policy):
    """Every step that it observes must be a `SkippingStep`."""

    _explorer: SkippingExplorer

    def __init__(self, drafter: SkippedDrafter, k_values: Sequence[int], start: int) -> None:
        # Always start at K=0: the prompts can be backfilled once drafting is expected to pay.
        super().__init__(k_values, 0, SkippingExplorer(k_values, drafter))
        self._drafter = drafter
        self._waited_steps = 0

    def add_engine_time(self, step: Step, seconds: float) -> None:
        assert isinstance(step, SkippingStep)
        if step.shadow_hits and (times := self.model.step_time.current) is not None:
            self._explorer.settle_shadow_draft(seconds - times.state[self._best])
        super().add_engine_time(step, seconds)

    def choose(self, batch: int) -> int:
        k = super().choose(batch)
        if isinstance(self._exploration, ShadowDraft):
            self._drafter.request_shadow_draft()
        return k

    def _is_steady(self, batch: int) -> bool:
        return not self._waited_steps and super()._is_steady(batch)

    def _faster_index(self, table: ThroughputTable) -> int | None:
        faster = super()._faster_index(table)
        if faster is not None and not self._best and self._waited_steps < _MAX_WAIT_STEPS:
            steps = min(_PAYBACK_STEPS + self._waited_steps, self._drafter.mean_remaining_tokens())
            saved = table.seconds[0] * (1 - table.throughput[0] / table.throughput[faster]) * steps
            if saved < _backfill_seconds(table, self._drafter):
                self._waited_steps += 1
                return None
        self._waited_steps = 0
        return faster


def _backfill_seconds(table: ThroughputTable, drafter: SkippedDrafter) -> float:
    return table.times.state[DRAFTER_TOKEN] * drafter.backfill_tokens()
