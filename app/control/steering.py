"""One engine's K: pinned or chosen, the steps in flight, and the record for the operator."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .curve import Curve
from .forecast import Forecast
from .laggards import Laggards
from .policy import Policy
from .step import Choice, Departure, Load, Step

# A step that departs from its K by more than this factor in time says too little of that K.
_FARTHEST = 1.6


class Steering:
    """Call `choose` as each step is scheduled, and `observe` as each ends, in the same order.

    Several steps may be in flight. `choices` rise from 0, and `fixed` is both the first K and
    the one to fall back on. With `drafts_late`, a step is observed before its drafts are made.
    """

    def __init__(
        self,
        choices: Sequence[int],
        fixed: int,
        drafter_rests: bool = False,
        drafts_late: bool = False,
    ) -> None:
        self._drafts_late = drafts_late
        self.choices, self._fixed, self._drafter_rests = choices, fixed, drafter_rests
        self._pinned: int | None = None
        self._failure: str | None = None
        self._drafted = fixed
        self._in_flight: deque[tuple[int, int, float]] = deque()
        self._ended = -math.inf
        self._steps = [0] * (choices[-1] + 1)
        self._errors = 0
        self._seconds = self._seconds_at_zero = 0.0
        self._forget()

    @property
    def tokens(self) -> int:
        """K, probes apart."""
        if self._pinned is not None:
            return self._pinned
        return self._fixed if self._failure else self._policy.tokens

    @property
    def ceiling(self) -> int:
        return self.choices[-1]

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    @property
    def is_auto(self) -> bool:
        return self._pinned is None and not self._failure

    def survival(self, of_drafts: bool = False) -> np.ndarray:
        """By position, the chance that the model's token is accepted: at all, or if it has one."""
        acceptance = self._forecast.acceptance
        tokens = np.array(acceptance.tokens)
        survival: np.ndarray = tokens[1:] - tokens[:-1]
        return survival * acceptance.of_drafts / max(survival[0], 1e-9) if of_drafts else survival

    def pin(self, tokens: int | None) -> None:
        """None hands K back to the policy, and after a failure to a new one."""
        self._pinned = tokens
        if tokens is None and self._failure:
            self._failure = None
            self._forget()

    def fail(self, error: Exception) -> bool:
        """Fall back to the fixed K. False if it already had."""
        first, self._failure = self._failure is None, type(error).__name__
        self._errors += 1
        self._in_flight.clear()
        return first

    def choose(self, load: Load, now: float, depth: int | None = None) -> Choice:
        """A `depth` is all that a lookup needs of the drafter in this step. The policy waits."""
        if self._failure:
            choice = Choice(self.tokens)
        elif self._pinned is None and depth is None:
            choice = self._policy.choose(load)
        else:
            self._policy.follow(load.batch)
            choice = Choice(self._pinned or depth or 0)
        self._steps[choice.tokens] += 1
        if not self._failure:
            self._in_flight.append((self._drafted, choice.tokens, now))
        self._drafted = choice.tokens
        return choice

    def observe(self, step: Step, now: float, departure: Departure | None = None) -> float:
        """Gives the step's seconds, or 0 if they are unknown."""
        if not self._in_flight:
            return 0
        verified, drafted, scheduled = self._in_flight.popleft()
        if self._drafts_late:  # The interval holds the making of the drafts that it verifies.
            drafted = verified
        # Steps overlap, so each is timed from the end of the last. With no request decoding, the
        # engine may have stood idle since.
        seconds = now - (self._ended if step.requests else max(self._ended, scheduled))
        self._ended = now
        if seconds == math.inf:
            return 0
        time, accepted, positions = departure or (1, sum(step.accepted), verified)
        plain = seconds / time if 1 / _FARTHEST < time < _FARTHEST else 0
        self._forecast.observe(step, plain, verified, drafted, positions)
        self._policy.earn(step, seconds / time)
        if pair := self._forecast.against_zero(step, verified, drafted, accepted):
            self._seconds += pair[0] * time
            self._seconds_at_zero += pair[1]
        return seconds

    def laggards(self, outcomes: Mapping[str, bool | None]) -> set[str]:
        """Whose next draft to drop, given whose last one had a token accepted."""
        if self._pinned is not None or self._failure:
            return set()
        self._laggards.observe(outcomes)
        return self._laggards.below(self._policy.break_even(), self._forecast.acceptance.of_drafts)

    def counters(self) -> dict[str, Any]:
        return {
            "tokens": self.tokens,
            "auto": self.is_auto,
            "steps": list(self._steps),
            "errors": self._errors,
            "seconds": self._seconds,
            "seconds_at_zero": self._seconds_at_zero,
        }

    def report(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        if self._pinned is not None:
            mode, reason = "pinned", f"K is pinned at {self._pinned}."
        elif self._failure:
            mode = "fallback"
            reason = (
                f"The policy failed with {self._failure}, so K is fixed. The log has the cause."
            )
        else:
            mode, reason = "auto", self._policy.reason()
        report = {"mode": mode, "num_speculative_tokens": self.tokens, "reason": reason}
        if self._failure:  # What was learnt may be the cause.
            return report | {"acceptance_by_position": [], "table": []}
        curves = sorted(self._forecast.costs.curves.items())
        survival = self._forecast.acceptance.tokens
        return report | {
            "acceptance_by_position": [
                round(survival[k] - survival[k - 1], 3) for k in range(1, len(survival))
            ],
            "table": [row for _, curve in curves if any(curve.steps) for row in self._rows(curve)],
        }

    def _rows(self, curve: Curve) -> list[dict[str, Any]]:
        forecast = self._forecast
        seconds = forecast.seconds(curve, curve.batch)
        rates = forecast.rates(curve, curve.batch, seconds)
        return [
            {
                "batch_size": curve.batch,
                "num_speculative_tokens": tokens,
                "timed_steps": curve.steps[index],
                "step_ms": round(1000 * seconds[index], 3),
                "tokens_per_step": round(forecast.acceptance.tokens[tokens], 3),
                "tokens_per_second": round(rates[index], 2),
            }
            for index, tokens in enumerate(self.choices)
        ]

    def _forget(self) -> None:
        self._laggards = Laggards()
        self._forecast = Forecast(self.choices, self._drafter_rests)
        self._policy = Policy(self._forecast, self._fixed, self._drafter_rests)
