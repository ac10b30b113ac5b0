"""Rank the settings by their scores, and name the winner."""

import math
from dataclasses import dataclass

from .comparison import Comparison
from .objective import ByLevel, Objective
from .results import BASELINE_SETTING, Candidate, Gain, K, Results, Setting

# The simpler of two settings wins if it is behind by less than the noise, and by less than this.
TIE_MARGIN = 0.03


@dataclass(frozen=True)
class ScoredSetting:
    setting: Setting
    figures: ByLevel
    score: float
    repeats: int

    @property
    def candidate(self) -> str:
        return self.setting.candidate

    @property
    def tokens(self) -> K:
        return self.setting.tokens


@dataclass(frozen=True)
class Ranking:
    """A snapshot of the runs so far, so make a new one after a round."""

    results: Results
    objective: Objective
    comparison: Comparison

    @classmethod
    def of(cls, results: Results) -> "Ranking":
        return cls(results, Objective.of(results.settings), Comparison(results))

    def scored(self, setting: Setting) -> ScoredSetting | None:
        """None if the setting was not measured, or exceeds the limits at every level."""
        figures = self.comparison.figures(setting)
        if figures is None or (score := self.objective.score(figures)) is None:
            return None
        return ScoredSetting(setting, figures, score, self.comparison.repeats(setting))

    @property
    def baseline(self) -> ScoredSetting | None:
        return self.scored(BASELINE_SETTING)

    def swept(self, candidate: Candidate) -> list[ScoredSetting]:
        """The candidate's measured values of K, best first."""
        found = (self.scored(Setting(candidate.name, "sweep", k)) for k in candidate.tokens)
        return sorted(filter(None, found), key=lambda setting: -setting.score)

    def best_k(self, candidate: Candidate) -> ScoredSetting | None:
        if candidate.verified_tokens is not None:
            return self.scored(Setting(candidate.name, "sweep", candidate.verified_tokens))
        swept = self.swept(candidate)
        if len(swept) > 1 and swept[0].tokens == "auto" and self.ties(swept[0], swept[1]):
            return swept[1]  # A fixed K is simpler, so it wins the tie.
        return next(iter(swept), None)

    def best_per_candidate(self) -> list[tuple[Candidate, ScoredSetting]]:
        competing = (one for one in self.results.candidates if one.competes)
        return [(candidate, best) for candidate in competing if (best := self.best_k(candidate))]

    def winner(self) -> tuple[Candidate, ScoredSetting] | None:
        """The simplest of the candidates that tie for first, if any clearly beats the baseline."""
        base = self.baseline
        clear = [
            pair for pair in self.best_per_candidate() if base is None or self.beats(pair[1], base)
        ]
        if not clear:
            return None
        leader = max((setting for _, setting in clear), key=lambda setting: setting.score)
        return min(
            (pair for pair in clear if self.ties(leader, pair[1])),
            key=lambda pair: (
                pair[0].complexity,
                pair[1].tokens == "auto",
                pair[0].status != "confirmed",
                -pair[1].score,
            ),
        )

    def beats(self, one: ScoredSetting, other: ScoredSetting) -> bool:
        if self.objective.ranks_by_rate:  # A rate is held or it is not, so there is no interval.
            return self.objective.counted(one.figures)[0] > self.objective.counted(other.figures)[0]
        return self.gain(one, other).low > 1

    def ties(self, leader: ScoredSetting, other: ScoredSetting) -> bool:
        return not self.beats(leader, other) and leader.score - other.score < TIE_MARGIN

    def gain(self, one: ScoredSetting, other: ScoredSetting) -> Gain:
        width = self.comparison.half_width(one.setting, other.setting, self.objective)
        gap = one.score - other.score
        return Gain(value=math.exp(gap), low=math.exp(gap - width), high=math.exp(gap + width))
