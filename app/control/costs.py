"""Step time by batch size and K, learnt from steps that are noisy and hold prompts too."""

import math
from collections.abc import Sequence

from .curve import DRAFTER_TOKEN, TOKEN, Curve, Terms
from .step import Step

# Curves are kept at powers of two. One is used a little past the midpoint to the next, so that a
# batch that wavers there stays on it.
_REACH = 1.6
_SURPRISE_SIGMAS = 3
# For each step: how far the machine's speed drifts, as a share of the noise, and the ratios.
_SPEED_DRIFT = 0.15
_SHAPE_DRIFT = 0.0015
_SHAPE_PERIOD = 32
# After so many steps at a well-timed K, they tell only of the machine's speed: a few will do.
_LONG_RUN, _LONG_RUN_PERIOD = 4, 4
_WELL_TIMED = 32
# The error in what a straight line makes of prompts, and of a batch that is not the curve's.
_LINE_ERROR = 0.2


class Costs:
    def __init__(self, choices: Sequence[int]) -> None:
        self.choices = choices
        self.curve: Curve | None = None
        self.curves: dict[int, Curve] = {}
        # The relative variance of one step's time.
        self.noise = 0.1**2
        self._steps = self._run = 0
        self._left_at: dict[int, int] = {}
        self._last_index = -1
        self._largest_prefill = (0, 0.0)

    def follow(self, batch: int) -> bool:
        """Take up the curve for this batch size. True if it is another one."""
        old = self.curve
        if old is None or old.batch / _REACH <= batch <= old.batch * _REACH:
            return False
        self._left_at[old.batch] = self._steps
        curve = old.moved(_nearest(batch))
        if known := self.curves.get(curve.batch):
            away = self._steps - self._left_at[curve.batch]
            known.doubt_speed(min(0.3, 0.03 * math.sqrt(away)))
            known.doubt_shape(min(0.3, _SHAPE_DRIFT * math.sqrt(away)))
            curve = min(known, curve, key=Curve.vagueness)
        self.curve = self.curves[curve.batch] = curve
        return True

    def observe(self, step: Step, seconds: float, verified_at: int, drafted_at: int) -> None:
        """The two indices are those of the K that the step verified, and the K that it drafted."""
        tokens, curve = step.requests + sum(step.verified), self.curve
        steady = verified_at == drafted_at
        if curve is None:
            self._start(step, seconds, tokens, drafted_at, steady)
            return
        self._steps += 1
        if self._steps % _SHAPE_PERIOD == 0:
            curve.doubt_shape(_SHAPE_DRIFT * math.sqrt(_SHAPE_PERIOD))
        if not (steady or step.prompt_tokens or step.drafter_tokens):
            return  # Part of its time belongs to each K, and nothing says how much.

        self._run = self._run + 1 if drafted_at == self._last_index else 0
        long_run = self._run > _LONG_RUN and curve.steps[drafted_at] > _WELL_TIMED
        if long_run and self._run % _LONG_RUN_PERIOD and not step.prompt_tokens:
            return

        terms, unsure = _terms(curve, step, tokens, verified_at, drafted_at)
        expected, variance, together = curve.predict(terms)
        error = seconds - expected
        variance += self.noise * expected**2 + unsure**2
        plain = not (step.prompt_tokens or step.drafter_tokens)
        if plain:
            sigmas = min(error**2 / variance, _SURPRISE_SIGMAS**2)
            self.noise = min(0.1, max(0.02**2, self.noise * (1 + (sigmas - 1) / 32)))
        if error**2 > _SURPRISE_SIGMAS**2 * variance:
            self._doubt(curve, step, drafted_at, error, expected)
        else:
            curve.correct(error, variance, together, _SPEED_DRIFT * math.sqrt(self.noise))
            curve.steps[drafted_at] += steady and step.requests > 0
        self._last_index = drafted_at

    def _doubt(self, curve: Curve, step: Step, index: int, error: float, expected: float) -> None:
        """One odd step may be a pause, so it only lets the next ones count for more."""
        seconds = min(abs(error), expected) / 2
        if step.prompt_tokens:
            curve.doubt(TOKEN, seconds / step.prompt_tokens)
        elif step.drafter_tokens:
            # Waking the drafter is too dear to be tried twice before it is believed.
            old = curve.state[DRAFTER_TOKEN]
            new = old + error / step.drafter_tokens
            curve.state[DRAFTER_TOKEN] = min(16 * old, max(old / 2, new))
            curve.doubt(DRAFTER_TOKEN, seconds / step.drafter_tokens)
        elif curve.steps[index] < 3:
            curve.doubt(index, seconds)
        else:
            curve.doubt_speed(seconds / expected)
            if index != self._last_index:
                curve.doubt(index, seconds / 2)

    def _start(self, step: Step, seconds: float, tokens: int, index: int, steady: bool) -> None:
        if not (step.requests and steady) or step.prompt_tokens > 8 * tokens:
            self._largest_prefill = max(
                self._largest_prefill, (tokens + step.prompt_tokens, seconds)
            )
            self._steps += 1
            if not step.requests or self._steps < 16:  # Else prompts are in every step here.
                return
        most, their_seconds = self._largest_prefill
        total = tokens + step.prompt_tokens
        per_token = seconds / total / 20
        if most > 2 * total:
            per_token = max(per_token, (their_seconds - seconds) / (most - total))
        per_token = min(per_token, seconds / total)
        seconds -= per_token * step.prompt_tokens
        curve = Curve(self.choices, step.requests, index, seconds, per_token)
        self.curve = curve.moved(_nearest(step.requests))
        self.curves[self.curve.batch] = self.curve


def _nearest(batch: int) -> int:
    return 1 << round(math.log2(batch))


def _terms(
    curve: Curve, step: Step, tokens: int, verified_at: int, drafted_at: int
) -> tuple[Terms, float]:
    """What the step was made of, and by how many seconds that may be off."""
    state = curve.state
    terms = curve.terms(drafted_at, tokens)
    decode = curve.seconds(drafted_at, tokens)
    unsure = _LINE_ERROR * abs(decode - state[drafted_at])
    if verified_at != drafted_at:
        terms = [(i, amount / 2) for i, amount in terms + curve.terms(verified_at, tokens)]
        unsure += abs(decode - curve.seconds(verified_at, tokens))
    for index, amount in ((TOKEN, step.prompt_tokens), (DRAFTER_TOKEN, step.drafter_tokens)):
        if amount:
            terms.append((index, amount))
            # A prompt may also cost a step its graph.
            unsure += _LINE_ERROR * (state[index] * amount + decode) / 2
    return terms, unsure
