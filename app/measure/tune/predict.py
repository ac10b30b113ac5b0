"""The figures at a K that was not measured, from those at a smaller K and a larger.

The cost of a step is close to a straight line in K. What a step yields follows from the
acceptance by position at the larger K, since a shorter draft is the start of a longer one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from .results import Figures


@dataclass(frozen=True)
class StepCostLine:
    low: tuple[int, Figures]
    high: tuple[int, Figures]
    # At the larger K: the tokens accepted at each position, per decode step.
    accepted: Sequence[float]

    def at(self, tokens: int) -> Figures:
        (first, a), (last, b) = self.low, self.high
        share = (tokens - first) / (last - first)

        def between(x: float, y: float) -> float:
            return x + (y - x) * share

        def per_token(x: float, y: float) -> float:
            return between(x * self._yield(first), y * self._yield(last)) / self._yield(tokens)

        # Prefill takes as long at any K, so it is no part of a step's cost.
        waiting = between(*(one.waiting_share / one.tokens_per_second for one in (a, b)))
        decoding = per_token(*((1 - one.waiting_share) / one.tokens_per_second for one in (a, b)))
        return Figures(
            tokens_per_second=1 / (waiting + decoding),
            token_ms=per_token(a.token_ms, b.token_ms),
            token_ms_p95=per_token(a.token_ms_p95, b.token_ms_p95),
            first_token_ms=between(a.first_token_ms, b.first_token_ms),
            first_token_ms_p95=between(a.first_token_ms_p95, b.first_token_ms_p95),
            waiting_share=waiting / (waiting + decoding),
        )

    def _yield(self, tokens: int) -> float:
        return 1 + sum(self.accepted[:tokens])
