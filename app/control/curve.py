"""How long a step takes at each K, near one batch size: a Kalman filter.

Its state is in seconds: a full step at each K, one more token through the target, and one token
through the drafter. The machine's speed may drift, but that scales them all, so steps that are
close in time settle the ratios, and only ratios decide K. Every constant here is a ratio too.
"""

import copy
import math
from collections.abc import Sequence
from functools import cache

Matrix = list[list[float]]
# An observation: which entries of the state it is made of, and how much of each.
Terms = list[tuple[int, float]]

TOKEN, DRAFTER_TOKEN = -2, -1
# Even a step that is bound by arithmetic has some cost that is not for its tokens.
_MAX_FOR_TOKENS = 0.9


@cache
def _shapes(choices: tuple[int, ...]) -> Matrix:
    """How the costs of two values of K err together.

    Drafting at all has a cost, each token adds to it, neighbours are alike, and none is exact.
    """

    def between(one: int, other: int) -> float:
        a, b = math.log1p(one), math.log1p(other)
        near = math.exp(-2 * (a - b) ** 2)
        return 0.8 * (one > 0 and other > 0) + 0.4 * a * b + 0.03 * near + 0.012 * (one == other)

    return [[between(one, other) for other in choices] for one in choices]


def _guess(choices: Sequence[int], index: int, seconds: float, one_each: float) -> list[float]:
    """Every K from the one at `index`. `one_each` is the time of a token for each request."""
    for_tokens = [one_each * (tokens + 1) for tokens in choices]
    rest = [1 + 0.1 * tokens + 0.2 * (tokens > 0) for tokens in choices]
    share = min(_MAX_FOR_TOKENS, for_tokens[index] / seconds)
    return [
        seconds * (share * a / for_tokens[index] + (1 - share) * b / rest[index])
        for a, b in zip(for_tokens, rest, strict=True)
    ]


class Curve:
    def __init__(
        self, choices: Sequence[int], batch: int, index: int, seconds: float, per_token: float
    ) -> None:
        """A wide guess from one step, which took `seconds` with K at `choices[index]`."""
        self.choices, self.batch = tuple(choices), batch
        self.steps = [0] * len(choices)
        self.state = _guess(choices, index, seconds, per_token * batch)
        self.state += [per_token, per_token / 10]
        self._covariance = [[0.0] * len(self.state) for _ in self.state]
        self.doubt_speed(0.3)
        self.doubt_shape(0.45)
        self.doubt(TOKEN, per_token)
        self.doubt(DRAFTER_TOKEN, per_token / 10)

    def terms(self, index: int, tokens: float) -> Terms:
        """A step at that K whose decoding requests put `tokens` through the target."""
        full = self.batch * (self.choices[index] + 1)
        if self.state[TOKEN] * full < _MAX_FOR_TOKENS * self.state[index]:
            return [(index, 1), (TOKEN, tokens - full)]
        return [(index, 1 + _MAX_FOR_TOKENS * (tokens / full - 1))]

    def seconds(self, index: int, tokens: float) -> float:
        """The value of `terms`."""
        whole, full = self.state[index], self.batch * (self.choices[index] + 1)
        per_token, most = self.state[TOKEN], _MAX_FOR_TOKENS * whole / full
        return whole + (per_token if per_token < most else most) * (tokens - full)

    def predict(self, terms: Terms) -> tuple[float, float, list[float]]:
        """The seconds, their variance, and their covariance with each entry of the state."""
        seconds, together = 0.0, [0.0] * len(self.state)
        for index, amount in terms:
            if amount:
                seconds += self.state[index] * amount
                row = self._covariance[index]
                together = [a + b * amount for a, b in zip(together, row, strict=True)]
        return seconds, sum([together[index] * amount for index, amount in terms]), together

    def correct(self, error: float, variance: float, together: list[float], drift: float) -> None:
        """Take in the error of a prediction, then let the machine's speed move by `drift`."""
        gains = [value / variance for value in together]
        # A straight line could overshoot zero.
        state = [max(x + gain * error, x / 3) for x, gain in zip(self.state, gains, strict=True)]
        moves = [x * drift for x in state]
        columns = range(len(state))
        self.state = state
        self._covariance = [
            [row[j] - gain * together[j] + move * moves[j] for j in columns]
            for row, gain, move in zip(self._covariance, gains, moves, strict=True)
        ]

    def variance(self, one: int, other: int) -> float:
        """Of the logarithm of the ratio between two costs."""
        a, b, rows = self.state[one], self.state[other], self._covariance
        apart = (rows[one][one] * b / a + rows[other][other] * a / b) - 2 * rows[one][other]
        return apart / (a * b) if apart > 0 else 0

    def vagueness(self) -> float:
        return sum(self.variance(index - 1, index) for index in range(1, len(self.choices)))

    def doubt(self, index: int, seconds: float) -> None:
        self._covariance[index][index] += seconds**2

    def doubt_speed(self, share: float) -> None:
        self._doubt_together([x * share for x in self.state])

    def doubt_shape(self, share: float) -> None:
        for row, shape, x in zip(self._covariance, _shapes(self.choices), self.state, strict=False):
            for column, amount in enumerate(shape):
                row[column] += amount * share**2 * x * self.state[column]
        for index in (TOKEN, DRAFTER_TOKEN):
            self.doubt(index, max(self.state[index], self.state[TOKEN] / 20) * share)

    def moved(self, batch: int) -> "Curve":
        """What this says of another batch size: the same steps, with other numbers of tokens."""
        curve = copy.copy(self)
        curve.batch, curve.steps = batch, [0] * len(self.choices)
        curve.state = [self.seconds(i, batch * (k + 1)) for i, k in enumerate(self.choices)]
        # With the tokens' time taken out, little is left but errors. A cost that is too high
        # would keep its K from ever being tried, so it gives way to a fresh guess.
        gone = max(0, 1 - curve.state[1] / self.state[1])
        guess = _guess(self.choices, 0, curve.state[0], self.state[TOKEN] * batch)
        curve.state = [x - gone * max(0, x - y) for x, y in zip(curve.state, guess, strict=True)]
        curve.state += self.state[TOKEN:]
        scales = [new / old for new, old in zip(curve.state, self.state, strict=True)]
        curve._covariance = [
            [value * a * b for value, b in zip(row, scales, strict=True)]
            for row, a in zip(self._covariance, scales, strict=True)
        ]
        distance = math.sqrt(abs(math.log2(batch / self.batch)))
        curve._doubt_together([(a - b) / 3 for a, b in zip(curve.state, self.state, strict=True)])
        curve.doubt_speed(0.15 * distance)
        curve.doubt_shape(0.07 * distance)
        return curve

    def _doubt_together(self, moves: list[float]) -> None:
        for row, move in zip(self._covariance, moves, strict=True):
            row[:] = [value + move * other for value, other in zip(row, moves, strict=True)]
