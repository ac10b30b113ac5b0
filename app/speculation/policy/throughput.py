"""The expected throughput at each K value, which is the acceptance length over the step time."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

from .acceptance import AcceptanceModel
from .kalman import StepTimeFilter
from .step import Step
from .step_time import StepTimeModel

# With a larger relative error, the ratio of a step's time to that at K=0 counts as unknown.
_MAX_RATIO_ERROR = 0.1
_MIN_STEPS_AT_ZERO = 3


class ThroughputTable(NamedTuple):
    times: StepTimeFilter
    batch: int
    # For each K value, the seconds of a step, and the output tokens per second.
    seconds: list[float]
    throughput: list[float]


class ThroughputModel:
    _step_time_class = StepTimeModel

    def __init__(self, k_values: Sequence[int]) -> None:
        self.k_values = k_values
        self.acceptance = AcceptanceModel(k_values[-1])
        self.step_time = self._step_time_class(k_values)
        # A drafter is often worse on contexts that are longer than those it was trained on.
        self.acceptance_by_context = {self.step_time.context: self.acceptance}
        # A pinned K may lie between two K values, and then has no index.
        self._index = {k: index for index, k in enumerate(k_values)}

    def set_context(self, mean_tokens: float) -> None:
        if not self.step_time.select_context(mean_tokens):
            return
        if (known := self.acceptance_by_context.get(self.step_time.context)) is None:
            known = self.acceptance_by_context[self.step_time.context] = copy.deepcopy(
                self.acceptance
            )
            known.restart(known.rates[0])
        self.acceptance = known

    def restart_acceptance(self, first_rate: float | None) -> None:
        for acceptance in self.acceptance_by_context.values():
            acceptance.restart(first_rate)

    def observe(
        self, step: Step, seconds: float, verified_k: int, drafted_k: int, num_positions: int
    ) -> None:
        """Learn acceptance at the first `num_positions`, and the time unless `seconds` is 0."""
        if batch := step.num_decode_reqs:
            self.acceptance.observe(num_positions, batch, step.verified, step.accepted)
        if seconds > 0 and verified_k in self._index and drafted_k in self._index:
            self.step_time.observe(step, seconds, self._index[verified_k], self._index[drafted_k])

    def predict(
        self, times: StepTimeFilter, batch: int, acceptance: AcceptanceModel
    ) -> ThroughputTable:
        widths, tokens = acceptance.widths, acceptance.tokens_per_step
        seconds = [times.seconds(i, batch * (1 + widths[k])) for i, k in enumerate(self.k_values)]
        by_k = zip(self.k_values, seconds, strict=True)
        return ThroughputTable(times, batch, seconds, [batch * tokens[k] / t for k, t in by_k])

    def compare_with_zero(
        self, step: Step, verified_k: int, drafted_k: int, accepted_tokens: int
    ) -> tuple[float, float] | None:
        """The seconds of the step's decoding, and those that its tokens would take at K=0.

        The speed-up estimate sums these. The result is None while either time is too uncertain.
        """
        times, batch = self.step_time.current, step.num_decode_reqs
        if times is None or not batch or not self._is_timed(times, verified_k):
            return None
        # Also skip a step that switches to an untimed K: its cost would enter the speed-up
        # before its gain does.
        if drafted_k != verified_k and not self._is_timed(times, drafted_k):
            return None
        seconds = times.seconds(self._index[verified_k], batch + sum(step.verified))
        return seconds, (1 + accepted_tokens / batch) * times.seconds(0, batch)

    def _is_timed(self, times: StepTimeFilter, k: int) -> bool:
        if k == 0:
            return times.timed_steps[0] >= _MIN_STEPS_AT_ZERO
        index = self._index.get(k)
        if index is None or not (times.timed_steps[0] and times.timed_steps[index]):
            return False
        return times.log_ratio_variance(0, index) < _MAX_RATIO_ERROR**2
