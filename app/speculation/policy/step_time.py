"""Learns the step time by batch size, context length and K, from steps that may include prefill.

Batch sizes and mean context lengths are rounded to powers of two, and each such bucket has its own
Kalman filter. Time is not linear in the context, because attention kernels change with it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .kalman import TOKEN, StepTimeFilter, Terms
from .step import Step

# A bucket stays in use a little past the midpoint to the next, so that a size that wavers
# there does not alternate between them.
_BUCKET_HYSTERESIS = 1.6
# Shorter contexts share this one's bucket, since attention is then a small part of a step.
_SHORT_CONTEXT = 2048
# How much the speed and the ratios between step times may change when the context doubles.
_CONTEXT_SPEED_NOISE, _CONTEXT_SHAPE_NOISE = 0.3, 0.12
_OUTLIER_SIGMAS = 3
# Process noise in the machine's speed for each step, as a share of the measurement noise.
_SPEED_DRIFT = 0.15
# Process noise in the ratios between the step times for each step, and how often it is added.
_SHAPE_DRIFT, _SHAPE_PERIOD = 0.0015, 32
# A long run of steps at one well-timed K says nothing about the other K values. So only one step
# in each period of such a run is learnt from.
_LONG_RUN, _LONG_RUN_PERIOD = 4, 4
_WELL_TIMED = 32
# The relative error of the linear terms, for prefill and for a batch that is not the bucket's.
_LINEAR_ERROR = 0.2


class Bucket(NamedTuple):
    context: int
    batch: int


class StepTimeModel:
    _filter_class = StepTimeFilter

    def __init__(self, k_values: Sequence[int]) -> None:
        self._k_values = k_values
        self.filters: dict[Bucket, StepTimeFilter] = {}
        # The context bucket of the step that is being scheduled, and that of `current`.
        self.context = self._current_context = _SHORT_CONTEXT
        # The filter of the current bucket. It is None until a step has been timed.
        self.current: StepTimeFilter | None = None
        # The relative variance of one step's time.
        self._noise = 0.1**2
        self._num_steps = self._run_length = 0
        # By bucket, the value of `_num_steps` when the engine left it.
        self._left_at: dict[Bucket, int] = {}
        self._last_index = -1
        # The tokens and seconds of the largest step before there was a filter.
        self._largest_prefill = (0, 0.0)

    def is_context_untimed(self) -> bool:
        """Whether the contexts are long, and K=0 has hardly been timed at their length."""
        own = (times for bucket, times in self.filters.items() if bucket.context == self.context)
        return self.context > _SHORT_CONTEXT and sum(times.timed_steps[0] for times in own) < 2

    def select_context(self, mean_tokens: float) -> bool:
        """Return whether the context bucket has changed. `select_bucket` then follows it."""
        if _is_near(tokens := max(mean_tokens, _SHORT_CONTEXT), self.context):
            return False
        self.context = _bucket(tokens)
        return True

    def select_bucket(self, batch: int) -> bool:
        """Make `current` the filter for this batch size, and return whether that changed it."""
        old, same_context = self.current, self.context == self._current_context
        if old is None or (same_context and _is_near(batch, old.batch)):
            return False
        self._left_at[Bucket(self._current_context, old.batch)] = self._num_steps
        bucket = Bucket(self.context, _bucket(batch))
        new = old.extrapolated(bucket.batch)
        distance = math.sqrt(abs(math.log2(self.context / self._current_context)))
        new.add_speed_noise(_CONTEXT_SPEED_NOISE * distance)
        new.add_shape_noise(_CONTEXT_SHAPE_NOISE * distance)
        if known := self.filters.get(bucket):
            steps_away = self._num_steps - self._left_at[bucket]
            known.add_speed_noise(min(0.3, 0.03 * math.sqrt(steps_away)))
            known.add_shape_noise(min(0.3, _SHAPE_DRIFT * math.sqrt(steps_away)))
            new = min(known, new, key=StepTimeFilter.total_variance) if same_context else known
        self.current = self.filters[bucket] = new
        self._current_context = self.context
        return True

    def observe(self, step: Step, seconds: float, verified_index: int, index: int) -> None:
        """The step verified drafts of the K at `verified_index`, and drafted the K at `index`."""
        num_tokens, times = step.num_decode_reqs + sum(step.verified), self.current
        same_k = verified_index == index
        if times is None:
            self._start(step, seconds, num_tokens, index, same_k)
            return
        self._num_steps += 1
        if self._num_steps % _SHAPE_PERIOD == 0:
            times.add_shape_noise(_SHAPE_DRIFT * math.sqrt(_SHAPE_PERIOD))
        prefill = self._prefill_terms(step)
        if not (prefill or same_k):
            return  # Part of the step's time belongs to each K, and nothing says how much.

        self._run_length = self._run_length + 1 if index == self._last_index else 0
        long_run = self._run_length > _LONG_RUN and times.timed_steps[index] > _WELL_TIMED
        if long_run and self._run_length % _LONG_RUN_PERIOD and not step.prompt_tokens:
            return

        terms, model_error = _terms(times, num_tokens, prefill, verified_index, index)
        expected, variance, cross = times.predict(terms)
        error = seconds - expected
        variance += self._noise * expected**2 + model_error**2
        if not prefill:
            squared_sigmas = min(error**2 / variance, _OUTLIER_SIGMAS**2)
            self._noise = min(0.1, max(0.02**2, self._noise * (1 + (squared_sigmas - 1) / 32)))
        if error**2 > _OUTLIER_SIGMAS**2 * variance:
            self._on_outlier(times, step, index, error, expected)
        else:
            times.update(error, variance, cross)
            times.add_speed_noise(_SPEED_DRIFT * math.sqrt(self._noise))
            times.timed_steps[index] += same_k and step.num_decode_reqs > 0
        self._last_index = index

    def _prefill_terms(self, step: Step) -> Terms:
        """The part of the step's observation vector that is not for decoding."""
        return [(TOKEN, step.prompt_tokens)] if step.prompt_tokens else []

    def _on_outlier(
        self, times: StepTimeFilter, step: Step, index: int, error: float, expected: float
    ) -> None:
        """An outlier may be a pause, so it only adds variance. A second one is then believed."""
        sigma = min(abs(error), expected) / 2
        if step.prompt_tokens:
            times.add_noise(TOKEN, sigma / step.prompt_tokens)
        elif times.timed_steps[index] < 3:
            times.add_noise(index, sigma)
            if index and self.context > _SHORT_CONTEXT:  # The drafter may be that slow at any K.
                times.add_shape_noise(min(1, abs(error) / expected / 2))
        else:
            times.add_speed_noise(sigma / expected)
            if index != self._last_index:
                times.add_noise(index, sigma / 2)

    def _start(self, step: Step, seconds: float, num_tokens: int, index: int, same_k: bool) -> None:
        """Make the first filter. Wait a few steps for one that is mostly decoding."""
        total = num_tokens + step.prompt_tokens
        if not (step.num_decode_reqs and same_k) or step.prompt_tokens > 8 * num_tokens:
            self._largest_prefill = max(self._largest_prefill, (total, seconds))
            self._num_steps += 1
            if not step.num_decode_reqs or self._num_steps < 16:
                return
        prefill_tokens, prefill_seconds = self._largest_prefill
        per_token = seconds / total / 20
        if prefill_tokens > 2 * total:
            per_token = max(per_token, (prefill_seconds - seconds) / (prefill_tokens - total))
        per_token = min(per_token, seconds / total)
        seconds -= per_token * step.prompt_tokens
        first = self._filter_class(self._k_values, step.num_decode_reqs, index, seconds, per_token)
        bucket = Bucket(self.context, _bucket(step.num_decode_reqs))
        self.current = self.filters[bucket] = first.extrapolated(bucket.batch)
        self._current_context = self.context


def _bucket(size: float) -> int:
    return 1 << round(math.log2(size))


def _is_near(size: float, bucket: int) -> bool:
    return bucket / _BUCKET_HYSTERESIS <= size <= bucket * _BUCKET_HYSTERESIS


def _terms(
    times: StepTimeFilter, num_tokens: int, prefill: Terms, verified_index: int, index: int
) -> tuple[Terms, float]:
    """The step's observation vector, and by how many seconds the linear model may be off."""
    terms, decode = times.terms(index, num_tokens), times.seconds(index, num_tokens)
    error = _LINEAR_ERROR * abs(decode - times.state[index])
    if verified_index != index:
        terms = [(i, amount / 2) for i, amount in terms + times.terms(verified_index, num_tokens)]
        error += abs(decode - times.seconds(verified_index, num_tokens))
    for entry, amount in prefill:
        # With prefill the decoding may be slower too, since the step has no full CUDA graph.
        error += _LINEAR_ERROR * (times.state[entry] * amount + decode) / 2
    return terms + prefill, error
