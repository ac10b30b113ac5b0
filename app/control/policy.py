"""At each step, the K with the most expected tokens per second, or a probe of another."""

from .curve import DRAFTER_TOKEN, TOKEN, Curve
from .forecast import Forecast
from .probes import Probe, Probes
from .step import Choice, Load, Step

# Another K must be this much faster, so that K does not flap between two that are level.
_MARGIN = 1.02
_DWELL = 4
# While K and the batch size stand still, the forecast is worked out once in so many steps.
_CALM_PERIOD = 4
# Waking a drafter must pay within this many steps, plus those spent waiting for it to.
_PAYBACK = 10
_LONGEST_WAIT = 50


class Policy:
    def __init__(self, forecast: Forecast, start: int, drafter_rests: bool) -> None:
        choices = self._choices = forecast.choices
        self._forecast = forecast
        self._probes = Probes(forecast, drafter_rests)
        if drafter_rests:  # It can read the prompts later, once drafting is expected to pay.
            start = 0
        self._best = min(range(len(choices)), key=lambda index: abs(choices[index] - start))
        self._probe: Probe | None = None
        self._dwell = self._waited = self._skipped = 0
        self._rates: list[float] = []
        self._batch = 0
        self._earned = 0.0

    @property
    def tokens(self) -> int:
        """K, probes apart."""
        return self._choices[self._best]

    def earn(self, step: Step, seconds: float) -> None:
        if (curve := self._forecast.costs.curve) is not None:
            usual = curve.state[self._best]
            if step.guesses:
                self._probes.auditioned(seconds - usual)
            # A pause is no work, and pays for no probe.
            self._earned += seconds if step.prompt_tokens or seconds < 2 * usual else 2 * usual

    def follow(self, batch: int) -> None:
        if self._forecast.costs.follow(batch):
            self._probe, self._dwell = None, 0
            self._probes.settle()

    def choose(self, load: Load) -> Choice:
        forecast, batch = self._forecast, load.batch
        self.follow(batch)
        if (curve := forecast.costs.curve) is None:
            return Choice(self.tokens)
        if self._is_calm(batch) and self._skipped < _CALM_PERIOD - 1:
            self._skipped += 1
        elif self._probe is None or not self._probe.steps:
            self._probes.earn(self._skipped + 1, self._earned, curve.state[self._best])
            self._skipped, self._earned = 0, 0.0
            seconds = forecast.seconds(curve, batch)
            self._batch, self._rates = batch, forecast.rates(curve, batch, seconds)
            self._move(curve, load, seconds[0])
            self._probe = self._probes.next(curve, load, self._best, seconds, self._rates)
        if self._probe is None:
            return Choice(self.tokens)
        self._probe.steps -= 1
        return self._probe.choice

    def break_even(self) -> float:
        """How likely a draft token must be to be worth verifying. In a probe, every one is."""
        curve = self._forecast.costs.curve
        if curve is None or self._probe is not None or not self._rates:
            return 0
        return curve.state[TOKEN] * self._rates[self._best]

    def reason(self) -> str:
        if not self._rates:
            return f"No step has been timed yet, so K starts at {self.tokens}."
        rates, best = self._rates, self._best
        rival = max((i for i in range(len(rates)) if i != best), key=rates.__getitem__)
        text = (
            f"At a batch of {self._batch}, K={self.tokens} is expected to give {rates[best]:.1f} "
            f"tokens per second, and K={self._choices[rival]} {rates[rival]:.1f}."
        )
        if rates[rival] > rates[best]:
            text += " That is not yet enough to move."
        if (probe := self._probe) is not None:
            tried = "The drafter" if probe.choice.audition else f"K={probe.choice.tokens}"
            text += f" {tried} is being tried, because {probe.reason}."
        return text

    def _is_calm(self, batch: int) -> bool:
        if self._probe is not None or self._waited or self._dwell > -_DWELL:
            return False
        return abs(batch - self._batch) <= self._batch / 8 and not self._probes.is_judging

    def _move(self, curve: Curve, load: Load, step_seconds: float) -> None:
        rates, self._dwell = self._rates, self._dwell - 1
        fastest = max(rates)
        if self._dwell > 0 or fastest < rates[self._best] * _MARGIN:
            self._waited = 0
            return
        if not self._best and self._waited < _LONGEST_WAIT:
            # Its requests may end before the drafter has made up for reading them.
            steps = min(_PAYBACK + self._waited, load.tokens_left())
            saved = step_seconds * (1 - rates[0] / fastest) * steps
            if saved < curve.state[DRAFTER_TOKEN] * load.backlog():
                self._waited += 1
                return
        self._best, self._dwell, self._waited = rates.index(fastest), _DWELL, 0
        self._probes.settle(self.tokens)
