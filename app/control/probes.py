"""Which other K to try, and when the server can afford it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

from .curve import DRAFTER_TOKEN, Curve
from .forecast import Forecast
from .step import Choice, Load

# The first step at another K still verifies the old drafts, so it cannot be timed.
_STEPS = 4
_REST = 6
# Weighing every K is the dearest thing here, so a search that came to nothing is left out so often.
_SEARCHES_SKIPPED = 2
# The least expected gain that is worth a probe, and one that has to wake the drafter.
_MIN_GAIN, _MIN_GAIN_TO_WAKE = 0.0005, 0.003
# A K with fewer timed steps is tried unpaid, if that should pay for itself within so many steps.
_NEW, _PAYBACK = 9, 50
_NORMAL = NormalDist()
_WANTED_ERROR = 0.035
_TEXT_PERIOD = 24
_AUDITION_PERIOD = 48


@dataclass
class Purse:
    """Seconds that probes may lose: a share of the engine's time, saved up to a few steps."""

    share: float
    steps: float
    # The steps that it starts with.
    first: float
    seconds: float | None = None
    saving_for: float = 0

    def earn(self, seconds: float, usual_step: float) -> None:
        if self.seconds is None:
            self.seconds = self.first * usual_step
        most = max(self.steps * usual_step, self.saving_for)
        self.seconds = min(self.seconds + self.share * seconds, most)

    def spend(self, price: float) -> bool:
        if self.seconds is None or self.seconds < price:
            self.saving_for = price
            return False
        self.seconds, self.saving_for = self.seconds - price, 0
        return True

    def refund(self, price: float) -> None:
        self.seconds = (self.seconds or 0) + price


@dataclass
class Probe:
    choice: Choice
    steps: int
    reason: str
    purse: Purse
    price: float


class Probes:
    """One purse looks for a better K. The other watches K=0 while drafting, and else the text."""

    def __init__(self, forecast: Forecast, drafter_rests: bool) -> None:
        self._forecast = forecast
        self._drafter_rests = drafter_rests
        self._search = Purse(share=0.006, steps=8, first=8)
        # A drafter that rests starts at K=0, so that is timed already.
        self._watch = Purse(share=0.01, steps=3, first=0.5 if drafter_rests else 3)
        self._last: Probe | None = None
        self._rest, self._skips = _REST, 0
        self._rate_before = math.inf
        self._since_probe = 0

    @property
    def is_judging(self) -> bool:
        """The last probe's steps may still be in flight."""
        return self._since_probe < 3

    def earn(self, steps: int, seconds: float, usual_step: float) -> None:
        self._rest -= steps
        self._since_probe += steps
        self._search.earn(seconds, usual_step)
        self._watch.earn(seconds, usual_step)

    def auditioned(self, seconds: float) -> None:
        """It took so much longer than a plain step. No curve learns that, so the purse does."""
        if (last := self._last) is not None and last.choice.audition:
            last.purse.refund(max(0, last.price - max(0, seconds)))
            last.price = 0

    def settle(self, tokens: int | None = None) -> None:
        """K or the batch has moved. A probe that found the new K has lost nothing."""
        if self._last is not None and self._last.choice.tokens == tokens:
            self._last.purse.refund(self._last.price)
        self._last, self._rest, self._skips = None, _REST, 0

    def next(
        self, curve: Curve, load: Load, best: int, seconds: Sequence[float], rates: Sequence[float]
    ) -> Probe | None:
        last, rate = self._last, self._forecast.acceptance.rates[0]
        if not best and last is not None and rate > self._rate_before + 0.05:
            self._rate_before, self._since_probe = rate, 0  # The text looks better: look again.
            return self._look_at_text(curve, load, seconds, rates, again=True)
        if self._rest > 0:
            return None
        self._rest = _REST
        if best:
            probe = self._baseline(curve, best, seconds, rates)
        else:
            probe = self._look_at_text(curve, load, seconds, rates)
        if probe is None and self._skips:
            self._skips -= 1
        elif probe is None:
            probe = self._better(curve, load, best, seconds, rates)
            self._skips = 0 if probe else _SEARCHES_SKIPPED
        if probe is not None:
            self._since_probe = 0
            self._last, self._rate_before = probe, math.inf if best else rate
        return probe

    def _better(
        self, curve: Curve, load: Load, best: int, seconds: Sequence[float], rates: Sequence[float]
    ) -> Probe | None:
        """The K that might gain the most for what it risks."""
        choices, acceptance = self._forecast.choices, self._forecast.acceptance
        wake = 0 if best else curve.state[DRAFTER_TOKEN] * load.backlog()
        least, offers = _MIN_GAIN_TO_WAKE if wake else _MIN_GAIN, []
        for index, tokens in enumerate(choices):
            gain = math.log(rates[index] / rates[best])
            # A few steps settle much of the doubt about time, and little of that about acceptance.
            variance = curve.variance(index, best) + acceptance.variance(tokens, choices[best]) / 2
            error = math.sqrt(variance)
            if error and (hope := _expected_gain(gain, error)) > least:
                loss = max(0, 1 - rates[index] / rates[best]) + error / 3
                price = _STEPS * seconds[index] * loss + wake
                offers.append((hope / (price + seconds[best]), index, price, hope))
        if not offers:
            return None
        _, index, price, hope = max(offers)
        # What the drafter reads as it wakes is of use only until those requests end.
        steps = min(_PAYBACK, load.tokens_left()) if wake else _PAYBACK
        if curve.steps[index] < _NEW and hope * steps * seconds[best] > price:
            price = 0
        tokens = choices[index]
        return _buy(Probe(Choice(tokens), _STEPS, "it may be faster", self._search, price))

    def _baseline(
        self, curve: Curve, best: int, seconds: Sequence[float], rates: Sequence[float]
    ) -> Probe | None:
        error = math.sqrt(curve.variance(0, best))
        if error < _WANTED_ERROR and curve.steps[0]:
            return None
        price = _STEPS * seconds[0] * (max(0, 1 - rates[0] / rates[best]) + error / 3)
        return _buy(Probe(Choice(0), _STEPS, "the speed-up needs its time", self._watch, price))

    def _look_at_text(
        self,
        curve: Curve,
        load: Load,
        seconds: Sequence[float],
        rates: Sequence[float],
        again: bool = False,
    ) -> Probe | None:
        choices, unseen = self._forecast.choices, self._forecast.acceptance.unseen_steps
        if not again and unseen < (_AUDITION_PERIOD if self._drafter_rests else _TEXT_PERIOD):
            return None
        if all((k + 1) * seconds[0] <= time for k, time in zip(choices, seconds, strict=True)):
            return None  # Even a drafter that is always right would lose.
        reason = "the text may have changed"
        if not self._drafter_rests:
            price = seconds[1] * max(0.02, 1 - rates[1] / rates[0])
            if again and max(rates[1:]) > 0.95 * rates[0]:  # The last look has paid for itself.
                self._watch.refund(price)
            return _buy(Probe(Choice(choices[1]), 1, reason, self._watch, price))
        if again or (backlog := load.audition_backlog()) is None:
            return None
        # One pass of the drafter costs less than a draft for one request would add to a step.
        one_pass = (seconds[1] - seconds[0]) / load.batch
        price = curve.state[DRAFTER_TOKEN] * backlog + max(0, one_pass)
        return _buy(Probe(Choice(0, audition=True), 1, reason, self._watch, price))


def _expected_gain(gain: float, error: float) -> float:
    """From knowing the truth, since a K that turns out slower is not kept."""
    return gain * _NORMAL.cdf(gain / error) + error * _NORMAL.pdf(gain / error)


def _buy(probe: Probe) -> Probe | None:
    return probe if probe.purse.spend(probe.price) else None
