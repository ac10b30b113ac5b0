"""Score a setting's figures by the objective and the limits that the user gave."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import mean

from ..bench.holding import highest_held
from .results import Figures, Level, TuneSettings

ByLevel = Mapping[Level, Figures]

# Of two settings that hold the same rate, this ranks the one with the lower TPOT first.
_TIE_BREAK = 0.001


@dataclass(frozen=True)
class Objective:
    levels: Sequence[Level]
    latency: bool = False
    tpot_limit: float | None = None
    ttft_limit: float | None = None
    open_loop: bool = False

    @classmethod
    def of(cls, settings: TuneSettings) -> "Objective":
        limits = settings.latency_limit_ms, settings.first_token_limit_ms
        latency = settings.objective == "latency"
        return cls(list(settings.levels), latency, *limits, bool(settings.open_requests))

    @property
    def has_limit(self) -> bool:
        return bool(self.tpot_limit or self.ttft_limit)

    @property
    def counts_one_level(self) -> bool:
        """Whether a setting is scored only at the best level that it holds."""
        return not self.latency and (self.has_limit or self.open_loop)

    @property
    def ranks_by_rate(self) -> bool:
        return self.open_loop and not self.latency

    @property
    def figure(self) -> str:
        """The figure that shows a setting's speed. In an open loop, the arrivals set throughput."""
        return "token_ms" if self.latency or self.open_loop else "tokens_per_second"

    def at(self, level: Level) -> "Objective":
        """The same figure at one level, with no limit."""
        return Objective([level], latency=self.figure == "token_ms")

    def allows(self, figures: Figures, slack: float = 0) -> bool:
        pairs = (
            (figures.token_ms_p95, self.tpot_limit),
            (figures.first_token_ms_p95, self.ttft_limit),
        )
        return figures.keeps_up and all(
            limit is None or value <= limit * (1 + slack) for value, limit in pairs
        )

    def counted(self, figures: ByLevel, slack: float = 0) -> Sequence[Level]:
        """The levels that enter the score. There are none if the setting holds no level."""
        if not self.counts_one_level:
            return self.levels
        allowed = [level for level in self.levels if self.allows(figures[level], slack)]
        if self.open_loop:
            held = highest_held({one: None if one in allowed else "over" for one in self.levels})
            return [] if held is None else [held]
        return sorted(allowed, key=lambda level: figures[level].tokens_per_second)[-1:]

    def score(self, figures: ByLevel, slack: float = 0) -> float | None:
        """A logarithm, where more is better. It is None if no level is within the limits."""
        levels = self.counted(figures, slack)
        return mean(self._score(level, figures[level]) for level in levels) if levels else None

    def _score(self, level: Level, figures: Figures) -> float:
        if self.latency:
            return -math.log(figures.token_ms)
        if self.open_loop:
            return math.log(level) - _TIE_BREAK * math.log(figures.token_ms)
        return math.log(figures.tokens_per_second)
