"""What each K is expected to give, from all that was learnt."""

from collections.abc import Sequence

from .acceptance import Acceptance
from .costs import Costs
from .curve import DRAFTER_TOKEN, Curve
from .step import Step

# Beyond this relative error, the ratio to K=0 is unknown.
_KNOWN = 0.1
_MIN_STEPS_AT_ZERO = 3
_PROMPT_MEMORY = 0.998


class Forecast:
    def __init__(self, choices: Sequence[int], drafter_rests: bool) -> None:
        self.choices = choices
        self.acceptance = Acceptance(choices[-1])
        self.costs = Costs(choices)
        self._index = {tokens: index for index, tokens in enumerate(choices)}
        self._drafter_rests = drafter_rests
        self._prompt_tokens = self._output_tokens = self._prompt_share = 0.0

    def observe(
        self, step: Step, seconds: float, verified: int, drafted: int, positions: int
    ) -> None:
        """The drafts are graded at so many `positions`. At 0 seconds the step is not timed."""
        if step.guesses:
            self.acceptance.observe_guesses(step.guesses)
        elif step.requests:
            self.acceptance.observe(positions, step.requests, step.verified, step.accepted)
        if seconds > 0 and not step.guesses and verified in self._index and drafted in self._index:
            self.costs.observe(step, seconds, self._index[verified], self._index[drafted])
        if self._drafter_rests:
            # Read as requests end: before that, their prompts are counted and their answers not.
            if step.ended_requests and self._output_tokens:
                self._prompt_share = self._prompt_tokens / self._output_tokens
            self._prompt_tokens = self._prompt_tokens * _PROMPT_MEMORY + step.prompt_tokens
            self._output_tokens *= _PROMPT_MEMORY
            self._output_tokens += step.requests + sum(step.accepted)

    def seconds(self, curve: Curve, batch: int) -> list[float]:
        """Of a step, for each of the choices."""
        widths = self.acceptance.widths
        return [curve.seconds(i, batch * (1 + widths[k])) for i, k in enumerate(self.choices)]

    def rates(self, curve: Curve, batch: int, seconds: Sequence[float]) -> list[float]:
        """Tokens per second, for each of the choices. Drafting pays for reading prompts too."""
        tokens, upkeep = self.acceptance.tokens, curve.state[DRAFTER_TOKEN] * self._prompt_share
        return [
            1 / (time / (batch * tokens[k]) + (upkeep if k else 0))
            for k, time in zip(self.choices, seconds, strict=True)
        ]

    def against_zero(
        self, step: Step, verified: int, drafted: int, accepted: int
    ) -> tuple[float, float] | None:
        """The seconds that the step's decoding took, and those it would have taken at K=0."""
        curve, index = self.costs.curve, self._index.get(verified)
        if curve is None or index is None or not step.requests:
            return None
        # Else the way to a K would be counted, and not yet what that K gains.
        if not _is_known(curve, index) or (
            drafted != verified and not _is_known(curve, self._index.get(drafted))
        ):
            return None
        steps = 1 + accepted / step.requests
        taken = curve.seconds(index, step.requests + sum(step.verified))
        if step.drafter_tokens > step.prompt_tokens:  # Every request waits while it catches up.
            taken += curve.state[DRAFTER_TOKEN] * (step.drafter_tokens - step.prompt_tokens)
        return taken, steps * curve.seconds(0, step.requests)


def _is_known(curve: Curve, index: int | None) -> bool:
    if index == 0:
        return curve.steps[0] >= _MIN_STEPS_AT_ZERO
    if index is None or not (curve.steps[0] and curve.steps[index]):
        return False
    return curve.variance(0, index) < _KNOWN**2
