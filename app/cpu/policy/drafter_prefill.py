"""Teaches the shared models of step time what a skipped draft model's prefill costs.

A drafter that always runs prefills every prompt token, so that cost is part of the token's. One
that is skipped at K=0 prefills only while K is above 0, and must backfill its KV cache when it
resumes. Those tokens get a price of their own here.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ...speculation.lookup.planning.cost_model import StepShape
from ...speculation.policy.acceptance import AcceptanceModel
from ...speculation.policy.kalman import StepTimeFilter, Terms
from ...speculation.policy.step import Step, by_position
from ...speculation.policy.step_time import StepTimeModel
from ...speculation.policy.throughput import ThroughputModel, ThroughputTable

# The entry of a `SkippingFilter`'s state that has the seconds for one token of drafter prefill.
DRAFTER_TOKEN = -2
_PROMPT_DECAY = 0.998


@dataclass(slots=True)
class SkippingStep(Step):
    # The tokens that the drafter prefilled, from prompts and in a backfill.
    drafter_tokens: int = 0
    has_finished_reqs: bool = False
    # For each token of a shadow draft, whether the drafter predicted it.
    shadow_hits: Sequence[bool] = ()


@dataclass(slots=True)
class SkippingShape(StepShape):
    """For the lookup's cost model, which already has a price for a token through the drafter."""

    drafter_tokens: int = 0

    def drafter_input_tokens(self) -> int:
        return StepShape.drafter_input_tokens(self) + self.drafter_tokens

    def is_mostly_decode(self) -> bool:
        return self.prompt_tokens + self.drafter_tokens < self.decode_tokens


class SkippingFilter(StepTimeFilter):
    def _token_priors(self, per_token: float) -> list[float]:
        return [per_token / 10, per_token]


class SkippingStepTimeModel(StepTimeModel):
    _filter_class = SkippingFilter

    def _prefill_terms(self, step: Step) -> Terms:
        assert isinstance(step, SkippingStep)
        terms = super()._prefill_terms(step)
        return [*terms, (DRAFTER_TOKEN, step.drafter_tokens)] if step.drafter_tokens else terms

    def _on_outlier(
        self, times: StepTimeFilter, step: Step, index: int, error: float, expected: float
    ) -> None:
        assert isinstance(step, SkippingStep)
        if step.prompt_tokens or not step.drafter_tokens:
            super()._on_outlier(times, step, index, error, expected)
            return
        # A backfill is rare and expensive, so this outlier is believed at once, within bounds.
        old = times.state[DRAFTER_TOKEN]
        times.state[DRAFTER_TOKEN] = min(16 * old, max(old / 2, old + error / step.drafter_tokens))
        times.add_noise(DRAFTER_TOKEN, min(abs(error), expected) / 2 / step.drafter_tokens)


class SkippingThroughputModel(ThroughputModel):
    _step_time_class = SkippingStepTimeModel

    def __init__(self, k_values: Sequence[int]) -> None:
        super().__init__(k_values)
        self._prompt_tokens = self._output_tokens = self._prompt_to_output = 0.0

    def observe(
        self, step: Step, seconds: float, verified_k: int, drafted_k: int, num_positions: int
    ) -> None:
        assert isinstance(step, SkippingStep)
        if step.shadow_hits:
            max_k = self.k_values[-1]
            lengths = _accepted_lengths(step.shadow_hits, max_k)
            count = len(lengths)
            self.acceptance.observe(max_k, count, [count] * max_k, by_position(lengths))
        else:
            super().observe(step, seconds, verified_k, drafted_k, num_positions)
        # Take the ratio as requests finish. Earlier, a prompt is counted and its answer is not.
        if step.has_finished_reqs and self._output_tokens:
            self._prompt_to_output = self._prompt_tokens / self._output_tokens
        self._prompt_tokens = self._prompt_tokens * _PROMPT_DECAY + step.prompt_tokens
        self._output_tokens *= _PROMPT_DECAY
        self._output_tokens += step.num_decode_reqs + sum(step.accepted)

    def predict(
        self, times: StepTimeFilter, batch: int, acceptance: AcceptanceModel
    ) -> ThroughputTable:
        """Every K above 0 is charged for the drafter's prefill of prompts, which K=0 saves."""
        table = super().predict(times, batch, acceptance)
        per_output_token = times.state[DRAFTER_TOKEN] * self._prompt_to_output
        table.throughput[1:] = [1 / (1 / rate + per_output_token) for rate in table.throughput[1:]]
        return table

    def compare_with_zero(
        self, step: Step, verified_k: int, drafted_k: int, accepted_tokens: int
    ) -> tuple[float, float] | None:
        """A backfill counts as decoding time, because every decoding request waits for it."""
        assert isinstance(step, SkippingStep)
        pair = super().compare_with_zero(step, verified_k, drafted_k, accepted_tokens)
        backfilled = step.drafter_tokens - step.prompt_tokens
        if pair and backfilled > 0 and (times := self.step_time.current):
            return pair[0] + times.state[DRAFTER_TOKEN] * backfilled, pair[1]
        return pair


def _accepted_lengths(hits: Sequence[bool], k: int) -> list[int]:
    """The accepted length of each draft, had the engine drafted through these tokens."""
    lengths, start = [], 0
    while start < len(hits):
        length = [*hits[start : start + k], False].index(False)
        lengths.append(length)
        start += length + 1
    return lengths
