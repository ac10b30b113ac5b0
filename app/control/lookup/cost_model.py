"""A step's time from its tokens and the drafter's passes, so that width and depth are priced apart.

A Kalman filter over a linear model. Time is piecewise linear in the number of tokens, because on
most machines the first few are nearly free. No constant is in seconds.
"""

from typing import NamedTuple

import numpy as np

_KNOTS = np.array([1, 2, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256, 512, 1 << 20], float)
_SPANS = np.diff(_KNOTS)
# Indices into the state. From `_SLOPES` on, it has the seconds per token between each two knots.
_STEP, _REQUEST, _PASS, _PASS_REQUEST, _DRAFTER_TOKEN, _SLOPES = range(6)
# Relative measurement noise. Prefill has no logits and no full CUDA graph, so it fits less well.
_NOISE, _PREFILL_NOISE = 0.08, 0.25
_OUTLIER_SIGMAS = 3
# Process noise for each step: in the machine's speed, and in each coefficient alone.
_SPEED_DRIFT, _DRIFT = 0.015, 0.004
# Draft tokens are priced this many sigmas low, or an overpriced width would never be tried.
_OPTIMISM_SIGMAS = 0.5
_MAX_EARLY_STEPS = 16


class StepShape(NamedTuple):
    num_decode_reqs: int
    decode_tokens: int
    passes: int
    # As in `Step`.
    drafter_tokens: int = 0
    prompt_tokens: int = 0


def _by_segment(num_tokens: np.ndarray) -> np.ndarray:
    """For each count, how many of its tokens fall between each two knots."""
    segments: np.ndarray = np.minimum(np.maximum(num_tokens[:, None] - _KNOTS[:-1], 0), _SPANS)
    return segments


def _terms(shape: StepShape) -> np.ndarray:
    """The observation vector."""
    num_reqs, decode_tokens, passes, drafter_tokens, prompt_tokens = shape
    drafter_tokens += decode_tokens if passes else 0
    linear = [1, num_reqs, passes, passes * num_reqs, drafter_tokens]
    return np.concatenate([linear, _by_segment(np.array([decode_tokens + prompt_tokens]))[0]])


class StepCostModel:
    def __init__(self) -> None:
        # The steps seen before one that suits as a prior. None once there has been one.
        self._early: list[tuple[StepShape, float]] | None = []
        self._set_prior(StepShape(1, 1, 0), 1)

    def observe(self, shape: StepShape, seconds: float) -> None:
        if self._early is None:
            self._update(shape, seconds)
            return
        self._early.append((shape, seconds))
        mostly_decode = shape.prompt_tokens + shape.drafter_tokens < shape.decode_tokens
        if mostly_decode or len(self._early) > _MAX_EARLY_STEPS:
            early, self._early = self._early, None
            self._set_prior(shape, seconds)
            for earlier in reversed(early):
                self._update(*earlier)

    def seconds(self, shape: StepShape) -> float:
        return max(float(_terms(shape) @ self._state), self._min_seconds)

    def seconds_with_drafts(self, shape: StepShape, draft_tokens: np.ndarray) -> np.ndarray:
        """The seconds of that step with each of these numbers of draft tokens added."""
        before = shape.decode_tokens
        added = _by_segment(before + draft_tokens) - _by_segment(np.array([before]))
        variance = ((added @ self._covariance[_SLOPES:, _SLOPES:]) * added).sum(axis=1)
        extra = added @ self._state[_SLOPES:] - _OPTIMISM_SIGMAS * np.sqrt(np.maximum(variance, 0))
        if shape.passes:
            extra += draft_tokens * self._state[_DRAFTER_TOKEN]
        seconds: np.ndarray = self.seconds(shape) + np.maximum(extra, 0)
        return seconds

    def _set_prior(self, shape: StepShape, seconds: float) -> None:
        num_tokens = shape.decode_tokens + shape.prompt_tokens
        token = seconds / (num_tokens + 20)
        step = (seconds - token * num_tokens) / (1 + 0.1 * shape.passes)
        linear = [step, token / 10, step / 10, token / 10, token / 10]
        self._state = np.array(linear + [token] * len(_SPANS))
        self._covariance = np.diag(np.square(self._state))
        log_knots = np.log(_KNOTS[:-1])
        correlation = np.exp(-abs(log_knots[:, None] - log_knots) / 2)
        self._covariance[_SLOPES:, _SLOPES:] = (1.5 * token) ** 2 * correlation
        self._min_seconds = step / 100

    def _update(self, shape: StepShape, seconds: float) -> None:
        state, terms = self._state, _terms(shape)
        expected, cross = float(terms @ state), self._covariance @ terms
        noise = _PREFILL_NOISE if shape.prompt_tokens else _NOISE
        error = seconds - expected
        variance = float(terms @ cross) + (noise * max(expected, seconds / 2)) ** 2
        drift = _SPEED_DRIFT
        if error**2 > _OUTLIER_SIGMAS**2 * variance:
            # An outlier may be a pause, so it moves the state little and mostly adds variance.
            variance, drift = error**2 / 2, 0.1
        state = self._state = state + cross * (error / variance)
        state[:_SLOPES] = np.maximum(state[:_SLOPES], 0)
        self._covariance += np.outer(state, state * drift**2) - np.outer(cross, cross / variance)
        sigmas = _DRIFT * state
        # Attention slows as contexts grow. No term has their length, so this one drifts faster.
        sigmas[_REQUEST] += _DRIFT * expected / max(1, shape.num_decode_reqs)
        self._covariance += np.diag(sigmas**2)
