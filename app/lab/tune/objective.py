"""What counts as better."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean, mean

from .results import Figures, TuneSettings

Round = Mapping[int, Figures]


@dataclass(frozen=True)
class Objective:
    levels: Sequence[int]
    latency: bool = False
    token_limit: float | None = None
    first_token_limit: float | None = None

    @classmethod
    def of(cls, settings: TuneSettings) -> "Objective":
        limits = settings.latency_limit_ms, settings.first_token_limit_ms
        return cls(list(settings.requests), settings.objective == "latency", *limits)

    @property
    def limited(self) -> bool:
        return bool(self.token_limit or self.first_token_limit)

    def at(self, *levels: int) -> "Objective":
        """The same measure at those concurrencies, with no limit."""
        return Objective(levels, self.latency)

    def allows(self, figures: Figures, slack: float = 0) -> bool:
        pairs = (
            (figures.token_ms_p95, self.token_limit),
            (figures.first_token_ms_p95, self.first_token_limit),
        )
        return all(limit is None or value <= limit * (1 + slack) for value, limit in pairs)

    def counted(self, rounds: Sequence[Round], slack: float = 0) -> Sequence[int]:
        """Every concurrency. Under a limit, only the fastest one within it, if there is one."""
        if not self.limited:
            return self.levels
        typical = {level: average([one[level] for one in rounds]) for level in self.levels}
        allowed = [level for level in self.levels if self.allows(typical[level], slack)]
        return sorted(allowed, key=lambda level: typical[level].tokens_per_second)[-1:]

    def scores(self, rounds: Sequence[Round], slack: float = 0) -> list[float]:
        """A log score for each round. Empty if no concurrency keeps to the limit."""
        levels = self.counted(rounds, slack) if rounds else ()
        return [mean(self._score(one[level]) for level in levels) for one in rounds if levels]

    def _score(self, figures: Figures) -> float:
        return -math.log(figures.token_ms) if self.latency else math.log(figures.tokens_per_second)


def average(figures: Sequence[Figures]) -> Figures:
    columns = {name: [getattr(one, name) for one in figures] for name in Figures.model_fields}
    share = mean(columns.pop("waiting_share"))
    return Figures(waiting_share=share, **{k: geometric_mean(v) for k, v in columns.items()})
