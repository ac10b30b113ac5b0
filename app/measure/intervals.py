"""95% confidence intervals, by Student's t."""

import functools
import math
from collections.abc import Sequence
from statistics import fmean, variance
from typing import NamedTuple

import mpmath

_ALPHA = 0.05
# The quantile falls from 12.71 at one degree of freedom towards the normal's 1.96.
_QUANTILE_BRACKET = (1.9, 13)


class Ratio(NamedTuple):
    value: float
    # The ends of the interval are NaN if a group has a single sample.
    low: float
    high: float

    def __str__(self) -> str:
        interval = "" if math.isnan(self.low) else f" ({self.low:.2f} to {self.high:.2f})"
        return f"{self.value:.2f}{interval}"


@functools.cache
def t_quantile(degrees_of_freedom: float) -> float:
    """The half-width of the interval, in standard errors."""

    def excess_tail_mass(t: float) -> float:
        x = degrees_of_freedom / (degrees_of_freedom + t * t)
        return float(mpmath.betainc(degrees_of_freedom / 2, 0.5, 0, x, regularized=True)) - _ALPHA

    return float(mpmath.findroot(excess_tail_mass, _QUANTILE_BRACKET, "bisect", tol=1e-12))


def mean_ratio(*groups: Sequence[float]) -> Ratio:
    """The geometric mean of paired ratios, in which each group weighs the same.

    The interval is taken on the logarithms, with Welch's degrees of freedom.
    """
    logs = [list(map(math.log, group)) for group in groups]
    mean = fmean(map(fmean, logs))
    if min(map(len, logs)) < 2:
        return Ratio(math.exp(mean), math.nan, math.nan)
    squared_errors = [(variance(group) / len(group), len(group) - 1) for group in logs]
    half_width = 0.0
    if total := sum(error for error, _ in squared_errors):
        degrees = total**2 / sum(error**2 / count for error, count in squared_errors)
        half_width = t_quantile(degrees) * math.sqrt(total) / len(logs)
    return Ratio(math.exp(mean), math.exp(mean - half_width), math.exp(mean + half_width))
