"""Step time by batch size and K, learnt from steps that are noisy and may include prefill."""

import math
from collections.abc import Sequence
from typing import Protocol

from .kalman import DRAFTER_TOKEN, TOKEN, StepTimeFilter, Terms
from .step import Step

# There is a filter for each power of two. One stays in use a little past the midpoint to the next,
# so that a batch size that wavers there does not alternate between them.
_BUCKET_HYSTERESIS = 1.6
_OUTLIER_SIGMAS = 3
# Process noise for each step: in the machine's speed, as a share of the measurement noise, and in
# the ratios between the step times. The second is added once in `_SHAPE_PERIOD` steps.
_SPEED_DRIFT = 0.15
_SHAPE_DRIFT = 0.0015
_SHAPE_PERIOD = 32
# A run of steps at one well-timed K tells only of the machine's speed, so most of it is skipped.
_LONG_RUN, _LONG_RUN_PERIOD = 4, 4
_WELL_TIMED = 32
# The relative error of the linear terms, for prefill and for a batch that is not the bucket's.
_LINEAR_ERROR = 0.2


class StepTimes(Protocol):
    """What is known of step times near one batch size. An `index` is into the choices of K."""

    batch: int
    timed_steps: list[int]

    @property
    def token_seconds(self) -> float:
        """The time of one more token through the target."""

    @property
    def drafter_token_seconds(self) -> float:
        """The time of one of `Step.drafter_tokens`."""

    def full_step_seconds(self, index: int) -> float:
        """The time of a step in which `batch` requests verify K tokens each."""

    def seconds(self, index: int, num_tokens: float) -> float:
        """The time of a step whose decoding requests put `num_tokens` through the target."""

    def log_ratio_variance(self, one: int, other: int) -> float:
        """The variance of the log of the ratio between the step times at two indices."""


class StepTimeModel:
    def __init__(self, choices: Sequence[int]) -> None:
        self._choices = choices
        self._filter: StepTimeFilter | None = None
        self._filters: dict[int, StepTimeFilter] = {}
        # The relative variance of one step's time.
        self._noise = 0.1**2
        self._num_steps = self._run_length = 0
        # By bucket, the value of `_num_steps` when the batch size left it.
        self._left_at: dict[int, int] = {}
        self._last_index = -1
        self._largest_prefill = (0, 0.0)

    @property
    def current(self) -> StepTimes | None:
        """None until a step has been timed."""
        return self._filter

    @property
    def buckets(self) -> list[StepTimes]:
        return [self._filters[batch] for batch in sorted(self._filters)]

    def select_bucket(self, batch: int) -> bool:
        """Make `current` the bucket of this batch size. True if that changes it."""
        old = self._filter
        if old is None or old.batch / _BUCKET_HYSTERESIS <= batch <= old.batch * _BUCKET_HYSTERESIS:
            return False
        self._left_at[old.batch] = self._num_steps
        new = old.extrapolated(_bucket(batch))
        if known := self._filters.get(new.batch):
            steps_away = self._num_steps - self._left_at[new.batch]
            known.add_speed_noise(min(0.3, 0.03 * math.sqrt(steps_away)))
            known.add_shape_noise(min(0.3, _SHAPE_DRIFT * math.sqrt(steps_away)))
            new = min(known, new, key=StepTimeFilter.total_variance)
        self._filter = self._filters[new.batch] = new
        return True

    def observe(self, step: Step, seconds: float, verified_index: int, index: int) -> None:
        """The step verified drafts of the K at `verified_index`, and drafted the K at `index`."""
        num_tokens, kalman = step.num_decode_reqs + sum(step.verified), self._filter
        same_k = verified_index == index
        if kalman is None:
            self._start(step, seconds, num_tokens, index, same_k)
            return
        self._num_steps += 1
        if self._num_steps % _SHAPE_PERIOD == 0:
            kalman.add_shape_noise(_SHAPE_DRIFT * math.sqrt(_SHAPE_PERIOD))
        decode_only = not (step.prompt_tokens or step.drafter_tokens)
        if decode_only and not same_k:
            return  # Part of the step's time belongs to each K, and nothing says how much.

        self._run_length = self._run_length + 1 if index == self._last_index else 0
        long_run = self._run_length > _LONG_RUN and kalman.timed_steps[index] > _WELL_TIMED
        if long_run and self._run_length % _LONG_RUN_PERIOD and not step.prompt_tokens:
            return

        terms, model_error = _terms(kalman, step, num_tokens, verified_index, index)
        expected, variance, cross = kalman.predict(terms)
        error = seconds - expected
        variance += self._noise * expected**2 + model_error**2
        if decode_only:
            squared_sigmas = min(error**2 / variance, _OUTLIER_SIGMAS**2)
            self._noise = min(0.1, max(0.02**2, self._noise * (1 + (squared_sigmas - 1) / 32)))
        if error**2 > _OUTLIER_SIGMAS**2 * variance:
            self._on_outlier(kalman, step, index, error, expected)
        else:
            kalman.update(error, variance, cross, _SPEED_DRIFT * math.sqrt(self._noise))
            kalman.timed_steps[index] += same_k and step.num_decode_reqs > 0
        self._last_index = index

    def _on_outlier(
        self, kalman: StepTimeFilter, step: Step, index: int, error: float, expected: float
    ) -> None:
        """An outlier may be a pause, so it only adds variance: a second one is then believed."""
        sigma = min(abs(error), expected) / 2
        if step.prompt_tokens:
            kalman.add_noise(TOKEN, sigma / step.prompt_tokens)
        elif step.drafter_tokens:
            # A drafter's prefill is rare and expensive, so accept this outlier at once,
            # clamped to between 0.5 and 16 times the estimate.
            old = kalman.state[DRAFTER_TOKEN]
            new = old + error / step.drafter_tokens
            kalman.state[DRAFTER_TOKEN] = min(16 * old, max(old / 2, new))
            kalman.add_noise(DRAFTER_TOKEN, sigma / step.drafter_tokens)
        elif kalman.timed_steps[index] < 3:
            kalman.add_noise(index, sigma)
        else:
            kalman.add_speed_noise(sigma / expected)
            if index != self._last_index:
                kalman.add_noise(index, sigma / 2)

    def _start(self, step: Step, seconds: float, num_tokens: int, index: int, same_k: bool) -> None:
        """Make the first filter from a step that is mostly decoding, if one comes soon."""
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
        first = StepTimeFilter(self._choices, step.num_decode_reqs, index, seconds, per_token)
        self._filter = first.extrapolated(_bucket(step.num_decode_reqs))
        self._filters[self._filter.batch] = self._filter


def _bucket(batch: int) -> int:
    return 1 << round(math.log2(batch))


def _terms(
    kalman: StepTimeFilter, step: Step, num_tokens: int, verified_index: int, index: int
) -> tuple[Terms, float]:
    """The step's observation vector, and by how many seconds the linear model may be off."""
    state = kalman.state
    terms = kalman.terms(index, num_tokens)
    decode = kalman.seconds(index, num_tokens)
    error = _LINEAR_ERROR * abs(decode - state[index])
    if verified_index != index:
        terms = [(i, amount / 2) for i, amount in terms + kalman.terms(verified_index, num_tokens)]
        error += abs(decode - kalman.seconds(verified_index, num_tokens))
    for entry, amount in ((TOKEN, step.prompt_tokens), (DRAFTER_TOKEN, step.drafter_tokens)):
        if amount:
            terms.append((entry, amount))
            # With prefill the decoding may be slower too, since the step has no full CUDA graph.
            error += _LINEAR_ERROR * (state[entry] * amount + decode) / 2
    return terms, error
