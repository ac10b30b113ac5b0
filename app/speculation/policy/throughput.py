"""The expected throughput at each K: acceptance over step time."""

from collections.abc import Sequence
from typing import NamedTuple

from .acceptance import AcceptanceModel
from .step import Step
from .step_time import StepTimeModel, StepTimes

# With a larger relative error, the ratio of a step's time to that at K=0 counts as unknown.
_MAX_RATIO_ERROR = 0.1
_MIN_STEPS_AT_ZERO = 3


class ThroughputTable(NamedTuple):
    times: StepTimes
    batch: int
    # For each choice of K: the seconds of a step, and tokens per second.
    seconds: list[float]
    rates: list[float]


class ThroughputModel:
    def __init__(self, choices: Sequence[int]) -> None:
        self.choices = choices
        self.acceptance = AcceptanceModel(choices[-1])
        self.step_time = StepTimeModel(choices)
        self._index = {k: index for index, k in enumerate(choices)}

    def observe(
        self, step: Step, seconds: float, verified_k: int, drafted_k: int, num_positions: int
    ) -> None:
        """Learn acceptance at the first `num_positions`, and the time unless `seconds` is 0."""
        if step.num_decode_reqs:
            self.acceptance.observe(
                num_positions, step.num_decode_reqs, step.verified, step.accepted
            )
        if seconds > 0 and verified_k in self._index and drafted_k in self._index:
            self.step_time.observe(step, seconds, self._index[verified_k], self._index[drafted_k])

    def predict(self, times: StepTimes, batch: int) -> ThroughputTable:
        widths, tokens = self.acceptance.widths, self.acceptance.tokens_per_step
        overhead = self._drafting_overhead(times)
        seconds = [times.seconds(i, batch * (1 + widths[k])) for i, k in enumerate(self.choices)]
        rates = [
            1 / (time / (batch * tokens[k]) + (overhead if k else 0))
            for k, time in zip(self.choices, seconds, strict=True)
        ]
        return ThroughputTable(times, batch, seconds, rates)

    def compare_with_zero(
        self, step: Step, verified_k: int, drafted_k: int, accepted_tokens: int
    ) -> tuple[float, float] | None:
        """The seconds of the step's decoding, and those that its tokens would take at K=0."""
        times, index = self.step_time.current, self._index.get(verified_k)
        if times is None or index is None or not step.num_decode_reqs:
            return None
        # Also skip a step that switches to an untimed K: its cost would enter the speed-up
        # before its gain does.
        if not _is_known(times, index) or (
            drafted_k != verified_k and not _is_known(times, self._index.get(drafted_k))
        ):
            return None
        steps_at_zero = 1 + accepted_tokens / step.num_decode_reqs
        seconds = self._decode_seconds(times, step, index)
        return seconds, steps_at_zero * times.seconds(0, step.num_decode_reqs)

    def _decode_seconds(self, times: StepTimes, step: Step, index: int) -> float:
        return times.seconds(index, step.num_decode_reqs + sum(step.verified))

    def _drafting_overhead(self, times: StepTimes) -> float:
        """Seconds for each output token that any K above 0 costs outside the decode steps."""
        return 0


def _is_known(times: StepTimes, index: int | None) -> bool:
    if index == 0:
        return times.timed_steps[0] >= _MIN_STEPS_AT_ZERO
    if index is None or not (times.timed_steps[0] and times.timed_steps[index]):
        return False
    return times.log_ratio_variance(0, index) < _MAX_RATIO_ERROR**2
