"""Learns the step time by batch size and K, from steps that are noisy and may include prefill.

Batch sizes are rounded to powers of two, called buckets, and each bucket has its own Kalman filter.
"""

import math
from collections.abc import Sequence

from .kalman import TOKEN, StepTimeFilter, Terms
from .step import Step

# A bucket stays in use a little past the midpoint to the next, so that a batch size that wavers
# there does not alternate between them.
_BUCKET_HYSTERESIS = 1.6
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


class StepTimeModel:
    _filter_class = StepTimeFilter

    def __init__(self, k_values: Sequence[int]) -> None:
        self._k_values = k_values
        self.filters: dict[int, StepTimeFilter] = {}
        # The filter of the current bucket. It is None until a step has been timed.
        self.current: StepTimeFilter | None = None
        # The relative variance of one step's time.
        self._noise = 0.1**2
        self._num_steps = self._run_length = 0
        # By bucket, the value of `_num_steps` when the batch size left it.
        self._left_at: dict[int, int] = {}
        self._last_index = -1
        # The tokens and seconds of the largest step before there was a filter.
        self._largest_prefill = (0, 0.0)

    def select_bucket(self, batch: int) -> bool:
        """Make `current` the filter for this batch size, and return whether that changed it."""
        old = self.current
        if old is None or old.batch / _BUCKET_HYSTERESIS <= batch <= old.batch * _BUCKET_HYSTERESIS:
            return False
        self._left_at[old.batch] = self._num_steps
        new = old.extrapolated(_bucket(batch))
        if known := self.filters.get(new.batch):
            steps_away = self._num_steps - self._left_at[new.batch]
            known.add_speed_noise(min(0.3, 0.03 * math.sqrt(steps_away)))
            known.add_shape_noise(min(0.3, _SHAPE_DRIFT * math.sqrt(steps_away)))
            new = min(known, new, key=StepTimeFilter.total_variance)
        self.current = self.filters[new.batch] = new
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
        bucket = _bucket(step.num_decode_reqs)
        self.current = self.filters[bucket] = first.extrapolated(bucket)


def _bucket(batch: int) -> int:
    return 1 << round(math.log2(batch))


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
