"""Predicts a step's time from its tokens and the drafter's passes, to price width and K apart.

It is a Kalman filter over a linear model. Time is piecewise linear in the number of tokens, because
on most machines the first few are nearly free. No constant is in seconds.
"""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

import numpy as np

_KNOTS = (1, 2, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256, 512)
_STARTS, _SPANS = np.array(_KNOTS, float), np.diff([*_KNOTS, 1 << 20]).astype(float)
# Indices into the state. It has the seconds for each step, request, pass, pass of one request, and
# token that the drafter reads. From `_SLOPES` on, it has the target's seconds for each token
# between two neighbouring knots.
_STEP, _REQUEST, _PASS, _PASS_REQUEST, _DRAFTER_INPUT, _SLOPES = range(6)
# Relative measurement noise. Prefill has no logits and no full CUDA graph, so it fits less well.
_NOISE, _PREFILL_NOISE = 0.08, 0.25
_OUTLIER_SIGMAS = 3
# Process noise for each step: in the machine's speed, and in each coefficient alone.
_SPEED_DRIFT, _DRIFT = 0.015, 0.004
# Draft tokens are priced this many sigmas low, or an overpriced width would never be tried.
_OPTIMISM_SIGMAS = 0.5
_MAX_EARLY_STEPS = 16


@dataclass(slots=True)
class StepShape:
    num_decode_reqs: int
    decode_tokens: int
    passes: int
    prompt_tokens: int = 0

    def drafter_input_tokens(self) -> int:
        """The drafter's first pass reads every token that the target has just decoded."""
        return self.decode_tokens if self.passes else 0

    def is_mostly_decode(self) -> bool:
        return self.prompt_tokens < self.decode_tokens


def _linear_terms(shape: StepShape) -> tuple[int, ...]:
    """The observation vector, up to `_SLOPES`."""
    num_reqs, passes = shape.num_decode_reqs, shape.passes
    return 1, num_reqs, passes, passes * num_reqs, shape.drafter_input_tokens()


def _by_segment(num_tokens: np.ndarray) -> np.ndarray:
    """The rest of that vector: for each count, how many tokens fall between each two knots."""
    segments: np.ndarray = np.minimum(np.maximum(num_tokens[:, None] - _STARTS, 0), _SPANS)
    return segments


class StepCostModel:
    def __init__(self) -> None:
        # The prior is set from a step that is mostly decoding. Earlier steps wait here until then.
        self._early: list[tuple[StepShape, float]] | None = []
        self._set_prior(StepShape(1, 1, 0), 1)

    @property
    def has_prior(self) -> bool:
        """Before it has a prior, the model's times are only relative, and not in seconds."""
        return self._early is None

    def observe(self, shape: StepShape, seconds: float) -> None:
        if self._early is None:
            self._update(shape, seconds)
            return
        self._early.append((shape, seconds))
        if shape.is_mostly_decode() or len(self._early) > _MAX_EARLY_STEPS:
            early, self._early = self._early, None
            self._set_prior(shape, seconds)
            for earlier in reversed(early):
                self._update(*earlier)

    def seconds(self, shape: StepShape) -> float:
        """The product of the step's terms and the state, in plain Python as it is called often."""
        num_tokens = max(1, shape.decode_tokens + shape.prompt_tokens)
        knot, values = bisect_right(_KNOTS, num_tokens) - 1, self._values
        seconds = self._at_knots[knot] + (num_tokens - _KNOTS[knot]) * values[_SLOPES + knot]
        seconds += sum(map(mul, _linear_terms(shape), values))
        return max(seconds, self._min_seconds)

    def seconds_with_drafts(self, shape: StepShape, draft_tokens: np.ndarray) -> np.ndarray:
        """The seconds of that step with each of these rising numbers of draft tokens added."""
        terms = _by_segment(shape.decode_tokens + np.concatenate([[0], draft_tokens]))
        added, covariance = terms[1:] - terms[0], self._covariance[_SLOPES:, _SLOPES:]
        sigmas = np.sqrt(np.maximum(((added @ covariance) * added).sum(axis=1), 0))
        extra = added @ self._state[_SLOPES:] - _OPTIMISM_SIGMAS * sigmas
        if shape.passes:
            extra += draft_tokens * self._values[_DRAFTER_INPUT]
        # However uncertain their price, more tokens never take less time.
        seconds: np.ndarray = self.seconds(shape) + np.maximum.accumulate(np.maximum(extra, 0))
        return seconds

    def _set_state(self, state: np.ndarray) -> None:
        self._state = state
        self._values: list[float] = state.tolist()
        self._at_knots = list(accumulate((state[_SLOPES:] * _SPANS).tolist(), initial=0.0))

    def _set_prior(self, shape: StepShape, seconds: float) -> None:
        num_tokens = shape.decode_tokens + shape.prompt_tokens
        token = seconds / (num_tokens + 20)
        step = (seconds - token * num_tokens) / (1 + 0.1 * shape.passes)
        linear = [step, token / 10, step / 10, token / 10, token / 10]
        self._set_state(np.array(linear + [token] * len(_KNOTS)))
        self._covariance = np.diag(np.square(self._state))
        log_knots = np.log(_STARTS)
        correlation = np.exp(-abs(log_knots[:, None] - log_knots) / 2)
        self._covariance[_SLOPES:, _SLOPES:] = (1.5 * token) ** 2 * correlation
        self._min_seconds = step / 100

    def _update(self, shape: StepShape, seconds: float) -> None:
        num_tokens = np.array([shape.decode_tokens + shape.prompt_tokens])
        terms = np.concatenate([_linear_terms(shape), _by_segment(num_tokens)[0]])
        state = self._state
        expected, cross = float(terms @ state), self._covariance @ terms
        noise = _PREFILL_NOISE if shape.prompt_tokens else _NOISE
        error = seconds - expected
        variance = float(terms @ cross) + (noise * max(expected, seconds / 2)) ** 2
        drift = _SPEED_DRIFT
        if error**2 > _OUTLIER_SIGMAS**2 * variance:
            # An outlier may be a pause, so it moves the state little and mostly adds variance.
            variance, drift = error**2 / 2, 0.1
        state = state + cross * (error / variance)
        state[:_SLOPES] = np.maximum(state[:_SLOPES], 0)
        self._set_state(state)
        self._covariance += np.outer(state, state * drift**2) - np.outer(cross, cross / variance)
        sigmas = _DRIFT * state
        # Attention slows as contexts grow within their bucket, so this term drifts faster.
        sigmas[_REQUEST] += _DRIFT * expected / max(1, shape.num_decode_reqs)
        self._covariance += np.diag(sigmas**2)


class GraphedCostModel:
    """A step with too many tokens for a CUDA graph has the host launch each of its kernels.

    That can take several times as long, so such steps have a model of their own.
    """

    def __init__(self, graph_tokens: int) -> None:
        self._graph_tokens = graph_tokens
        self._graphed, self._eager = StepCostModel(), StepCostModel()

    def observe(self, shape: StepShape, seconds: float) -> None:
        (self._eager if self._is_eager(shape) else self._graphed).observe(shape, seconds)

    def seconds(self, shape: StepShape) -> float:
        return self._models()[self._is_eager(shape)].seconds(shape)

    def seconds_with_drafts(self, shape: StepShape, draft_tokens: np.ndarray) -> np.ndarray:
        eager = shape.decode_tokens + draft_tokens > self._graph_tokens
        models = self._models()
        if eager[0] == eager[-1]:
            return models[int(eager[0])].seconds_with_drafts(shape, draft_tokens)
        if_graphed, if_eager = (model.seconds_with_drafts(shape, draft_tokens) for model in models)
        seconds: np.ndarray = np.maximum.accumulate(np.where(eager, if_eager, if_graphed))
        return seconds

    def _is_eager(self, shape: StepShape) -> bool:
        return shape.decode_tokens + shape.prompt_tokens > self._graph_tokens

    def _models(self) -> tuple[StepCostModel, StepCostModel]:
        """The models for steps with and without a graph. Until both have a prior, one does both."""
        if self._graphed.has_prior and self._eager.has_prior:
            return self._graphed, self._eager
        known = self._eager if self._eager.has_prior else self._graphed
        return known, known
