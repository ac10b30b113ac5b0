"""A Kalman filter for the step time at each K value, near one batch size.

The state is in seconds. It has the time of a full step at each K value, and ends with the time of
one more token through the target. In a full step, `batch` requests verify K tokens each. An `index`
selects a K value, and also its entry in the state.

A drift in the machine's speed scales the whole state, so steps that are close in time settle the
ratios between the entries, and only ratios decide K. No constant is in seconds.
"""

import copy
import math
from collections.abc import Sequence
from functools import cache
from typing import Self

import numpy as np

# A sparse observation vector: indices into the state, each with its coefficient.
Terms = list[tuple[int, float]]

TOKEN = -1
# Even a compute-bound step has some cost that does not grow with its tokens.
_MAX_TOKEN_SHARE = 0.9


@cache
def _shape_kernel(k_values: tuple[int, ...]) -> np.ndarray:
    """The relative covariance between the step times at each two K values.

    Its four terms are a cost of drafting at all, a cost that grows with K, a likeness between
    neighbouring K values, and an independent error for each.
    """

    def between(one: int, other: int) -> float:
        a, b = math.log1p(one), math.log1p(other)
        near = math.exp(-2 * (a - b) ** 2)
        return 0.8 * (one > 0 and other > 0) + 0.4 * a * b + 0.03 * near + 0.012 * (one == other)

    return np.array([[between(one, other) for other in k_values] for one in k_values])


def _prior(k_values: Sequence[int], index: int, seconds: float, per_position: float) -> np.ndarray:
    """Extrapolate to every K value from a step that took `seconds` at `index`.

    `per_position` is the time of one more token for every request in the batch.
    """
    k = np.array(k_values)
    variable, fixed = per_position * (k + 1), 1 + 0.1 * k + 0.2 * (k > 0)
    share = min(_MAX_TOKEN_SHARE, variable[index] / seconds)
    relative = share * variable / variable[index] + (1 - share) * fixed / fixed[index]
    return np.asarray(seconds * relative)


class StepTimeFilter:
    def __init__(
        self, k_values: Sequence[int], batch: int, index: int, seconds: float, per_token: float
    ) -> None:
        """Start from a wide prior around one step, which took `seconds` at `index`."""
        self.k_values, self.batch = tuple(k_values), batch
        self.timed_steps = [0] * len(k_values)
        steps = _prior(k_values, index, seconds, per_token * batch)
        token_costs = self._token_priors(per_token)
        # A list, because single entries are read in every step, and numpy is slow at that.
        self.state: list[float] = steps.tolist() + token_costs
        self._covariance = np.diag(np.square([0] * len(k_values) + token_costs))
        self.add_speed_noise(0.3)
        self.add_shape_noise(0.45)

    def seconds(self, index: int, num_tokens: float) -> float:
        """The time of a step whose decoding requests put `num_tokens` through the target.

        This is the dot product of `terms` and the state, written out because it is called often.
        """
        whole, full = self.state[index], self.batch * (self.k_values[index] + 1)
        slope, max_slope = self.state[TOKEN], _MAX_TOKEN_SHARE * whole / full
        return whole + (slope if slope < max_slope else max_slope) * (num_tokens - full)

    def terms(self, index: int, num_tokens: float) -> Terms:
        """The observation vector of that step."""
        full = self.batch * (self.k_values[index] + 1)
        if self.state[TOKEN] * full < _MAX_TOKEN_SHARE * self.state[index]:
            return [(index, 1), (TOKEN, num_tokens - full)]
        return [(index, 1 + _MAX_TOKEN_SHARE * (num_tokens / full - 1))]

    def log_ratio_variance(self, one: int, other: int) -> float:
        """The variance of the log of the ratio between the step times at two indices."""
        a, b, entry = self.state[one], self.state[other], self._covariance.item
        apart: float = entry(one, one) * b / a + entry(other, other) * a / b - 2 * entry(one, other)
        return apart / (a * b) if apart > 0 else 0

    def total_variance(self) -> float:
        return sum(self.log_ratio_variance(i - 1, i) for i in range(1, len(self.k_values)))

    def predict(self, terms: Terms) -> tuple[float, float, np.ndarray]:
        """The predicted seconds, their variance, and their covariance with the state."""
        seconds, cross = 0.0, np.zeros(len(self.state))
        for index, amount in terms:
            if amount:
                seconds += self.state[index] * amount
                cross += self._covariance[index] * amount
        return seconds, sum([cross.item(index) * amount for index, amount in terms]), cross

    def update(self, error: float, variance: float, cross: np.ndarray) -> None:
        """The measurement update, for a prediction that was too low by `error` seconds."""
        gains = cross / variance
        # The floor keeps a linear update from making a time negative.
        pairs = zip(self.state, gains.tolist(), strict=True)
        self.state = [max(x + gain * error, x / 3) for x, gain in pairs]
        self._covariance -= gains[:, None] * cross

    def add_noise(self, index: int, sigma_seconds: float) -> None:
        self._covariance[index, index] += sigma_seconds**2

    def add_speed_noise(self, sigma: float) -> None:
        """Process noise that scales the whole state, and so leaves its ratios alone."""
        sigmas = np.array(self.state) * sigma
        self._covariance += sigmas[:, None] * sigmas

    def add_shape_noise(self, sigma: float) -> None:
        """Process noise in the ratios between the entries of the state."""
        size = len(self.k_values)
        sigmas = np.array(self.state[:size]) * sigma
        self._covariance[:size, :size] += _shape_kernel(self.k_values) * sigmas[:, None] * sigmas
        for index in range(size, len(self.state)):
            self.add_noise(index, max(self.state[index], self.state[TOKEN] / 20) * sigma)

    def extrapolated(self, batch: int) -> Self:
        """A prior for another batch size: the same steps, with other numbers of tokens."""
        steps = np.array([self.seconds(i, batch * (k + 1)) for i, k in enumerate(self.k_values)])
        # Towards a smaller batch, subtracting the tokens' time leaves mostly error. A time that is
        # too high would keep its K from ever being tried, so it is pulled down to a fresh prior.
        removed = max(0, 1 - steps[1] / self.state[1])
        prior = _prior(self.k_values, 0, steps[0], self.state[TOKEN] * batch)
        steps -= removed * np.maximum(0, steps - prior)

        new = copy.copy(self)
        new.batch, new.timed_steps = batch, [0] * len(steps)
        new.state = steps.tolist() + self.state[len(steps) :]
        scales, moves = np.divide(new.state, self.state), np.subtract(new.state, self.state) / 3
        new._covariance = self._covariance * np.outer(scales, scales) + np.outer(moves, moves)
        distance = math.sqrt(abs(math.log2(batch / self.batch)))
        new.add_speed_noise(0.15 * distance)
        new.add_shape_noise(0.07 * distance)
        return new

    def _token_priors(self, per_token: float) -> list[float]:
        """The end of the first state, which has the time of one token of each kind."""
        return [per_token]
