"""A Kalman filter for the step time at each K, near one batch size. Only `step_time` uses it.

The state is in seconds: a full step at each K, one more token through the target, and one token of
drafter prefill. A drift in the machine's speed scales the whole state, so steps that are close in
time settle the ratios between the entries, and only ratios decide K. No constant is in seconds.
"""

import copy
import math
from collections.abc import Sequence
from functools import cache

# A sparse observation vector: indices into the state, each with its coefficient.
Terms = list[tuple[int, float]]

TOKEN, DRAFTER_TOKEN = -2, -1
# Even a compute-bound step has some cost that does not grow with its tokens.
_MAX_TOKEN_SHARE = 0.9


@cache
def _shape_kernel(choices: tuple[int, ...]) -> list[list[float]]:
    """The relative covariance between the step times at two values of K.

    Its four terms are a cost of drafting at all, a cost that grows with K, a likeness between
    neighbouring values of K, and an independent error for each.
    """

    def between(one: int, other: int) -> float:
        a, b = math.log1p(one), math.log1p(other)
        near = math.exp(-2 * (a - b) ** 2)
        return 0.8 * (one > 0 and other > 0) + 0.4 * a * b + 0.03 * near + 0.012 * (one == other)

    return [[between(one, other) for other in choices] for one in choices]


def _prior(choices: Sequence[int], index: int, seconds: float, per_position: float) -> list[float]:
    """Extrapolate to every K from `seconds` at `choices[index]`.

    `per_position` is the time of one more token for every request in the batch.
    """
    variable = [per_position * (k + 1) for k in choices]
    fixed = [1 + 0.1 * k + 0.2 * (k > 0) for k in choices]
    share = min(_MAX_TOKEN_SHARE, variable[index] / seconds)
    return [
        seconds * (share * a / variable[index] + (1 - share) * b / fixed[index])
        for a, b in zip(variable, fixed, strict=True)
    ]


class StepTimeFilter:
    def __init__(
        self, choices: Sequence[int], batch: int, index: int, seconds: float, per_token: float
    ) -> None:
        """Start from a wide prior around one step, which took `seconds` at `choices[index]`."""
        self.choices, self.batch = tuple(choices), batch
        self.timed_steps = [0] * len(choices)
        self.state = _prior(choices, index, seconds, per_token * batch)
        self.state += [per_token, per_token / 10]
        self._covariance = [[0.0] * len(self.state) for _ in self.state]
        self.add_speed_noise(0.3)
        self.add_shape_noise(0.45)
        self.add_noise(TOKEN, per_token)
        self.add_noise(DRAFTER_TOKEN, per_token / 10)

    @property
    def token_seconds(self) -> float:
        return self.state[TOKEN]

    @property
    def drafter_token_seconds(self) -> float:
        return self.state[DRAFTER_TOKEN]

    def full_step_seconds(self, index: int) -> float:
        return self.state[index]

    def seconds(self, index: int, num_tokens: float) -> float:
        """The dot product of `terms` and the state, written out because it is called often."""
        whole, full = self.state[index], self.batch * (self.choices[index] + 1)
        slope, max_slope = self.state[TOKEN], _MAX_TOKEN_SHARE * whole / full
        return whole + (slope if slope < max_slope else max_slope) * (num_tokens - full)

    def log_ratio_variance(self, one: int, other: int) -> float:
        a, b, rows = self.state[one], self.state[other], self._covariance
        apart = (rows[one][one] * b / a + rows[other][other] * a / b) - 2 * rows[one][other]
        return apart / (a * b) if apart > 0 else 0

    def total_variance(self) -> float:
        return sum(self.log_ratio_variance(i - 1, i) for i in range(1, len(self.choices)))

    def terms(self, index: int, num_tokens: float) -> Terms:
        """The observation vector of a step at `choices[index]` with so many decode tokens."""
        full = self.batch * (self.choices[index] + 1)
        if self.state[TOKEN] * full < _MAX_TOKEN_SHARE * self.state[index]:
            return [(index, 1), (TOKEN, num_tokens - full)]
        return [(index, 1 + _MAX_TOKEN_SHARE * (num_tokens / full - 1))]

    def predict(self, terms: Terms) -> tuple[float, float, list[float]]:
        """The predicted seconds, their variance, and their covariance with the state."""
        seconds, cross = 0.0, [0.0] * len(self.state)
        for index, amount in terms:
            if amount:
                seconds += self.state[index] * amount
                row = self._covariance[index]
                cross = [a + b * amount for a, b in zip(cross, row, strict=True)]
        return seconds, sum([cross[index] * amount for index, amount in terms]), cross

    def update(self, error: float, variance: float, cross: list[float], drift: float) -> None:
        """The measurement update for a prediction's `error`, and then `add_speed_noise(drift)`."""
        gains = [value / variance for value in cross]
        # The floor keeps a linear update from making a time negative.
        state = [max(x + gain * error, x / 3) for x, gain in zip(self.state, gains, strict=True)]
        moves = [x * drift for x in state]
        columns = range(len(state))
        self.state = state
        self._covariance = [
            [row[j] - gain * cross[j] + move * moves[j] for j in columns]
            for row, gain, move in zip(self._covariance, gains, moves, strict=True)
        ]

    def add_noise(self, index: int, sigma_seconds: float) -> None:
        self._covariance[index][index] += sigma_seconds**2

    def add_speed_noise(self, sigma: float) -> None:
        """Process noise that scales the whole state, and so leaves its ratios alone."""
        self._add_correlated_noise([x * sigma for x in self.state])

    def add_shape_noise(self, sigma: float) -> None:
        """Process noise in the ratios between the entries of the state."""
        kernel = _shape_kernel(self.choices)
        for row, kernel_row, x in zip(self._covariance, kernel, self.state, strict=False):
            for column, amount in enumerate(kernel_row):
                row[column] += amount * sigma**2 * x * self.state[column]
        for index in (TOKEN, DRAFTER_TOKEN):
            self.add_noise(index, max(self.state[index], self.state[TOKEN] / 20) * sigma)

    def extrapolated(self, batch: int) -> "StepTimeFilter":
        """A prior for another batch size: the same steps, with other numbers of tokens."""
        new = copy.copy(self)
        new.batch, new.timed_steps = batch, [0] * len(self.choices)
        new.state = [self.seconds(i, batch * (k + 1)) for i, k in enumerate(self.choices)]
        # Towards a smaller batch, subtracting the tokens' time leaves mostly error. A time that is
        # too high would keep its K from ever being tried, so it is pulled down to a fresh prior.
        removed = max(0, 1 - new.state[1] / self.state[1])
        prior = _prior(self.choices, 0, new.state[0], self.state[TOKEN] * batch)
        new.state = [x - removed * max(0, x - y) for x, y in zip(new.state, prior, strict=True)]
        new.state += self.state[TOKEN:]
        scales = [x / old for x, old in zip(new.state, self.state, strict=True)]
        new._covariance = [
            [value * a * b for value, b in zip(row, scales, strict=True)]
            for row, a in zip(self._covariance, scales, strict=True)
        ]
        distance = math.sqrt(abs(math.log2(batch / self.batch)))
        new._add_correlated_noise([(a - b) / 3 for a, b in zip(new.state, self.state, strict=True)])
        new.add_speed_noise(0.15 * distance)
        new.add_shape_noise(0.07 * distance)
        return new

    def _add_correlated_noise(self, sigmas: list[float]) -> None:
        for row, sigma in zip(self._covariance, sigmas, strict=True):
            row[:] = [value + sigma * other for value, other in zip(row, sigmas, strict=True)]
