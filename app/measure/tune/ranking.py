"""Rank the settings by their scores, and name the winner."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from .changes import lost_features
from .comparison import Comparison
from .objective import ByLevel, Objective
from .results import BASELINE_SETTING, Candidate, Gain, K, Results, Setting

# The simpler of two settings wins if it is behind by less than the noise, and by less than this.
TIE_MARGIN = 0.03
# A speed-up may exceed the tokens a step by this much before it counts as the machine's doing.
_UNEXPLAINED_MARGIN = 0.05


@dataclass(frozen=True)
class ScoredSetting:
    setting: Setting
    figures: ByLevel
    score: float
    repeats: int
    # Whether it measured faster than its tokens a step allow. Its score is then cut to those.
    is_unexplained: bool = False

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
        repeats = self.comparison.repeats(setting)
        if score > (highest := self._highest_score(setting)) + _UNEXPLAINED_MARGIN:
            return ScoredSetting(setting, figures, highest, repeats, is_unexplained=True)
        return ScoredSetting(setting, figures, score, repeats)

    def _highest_score(self, setting: Setting) -> float:
        """A step with a draft is no faster than the baseline's, so its tokens bound the gain."""
        results, objective = self.results, self.objective
        if not setting.tokens or objective.counts_one_level or objective.open_loop:
            return math.inf
        (candidate,) = (one for one in results.candidates if one.name == setting.candidate)
        if self.baseline is None or candidate.deployment.engine != results.baseline.engine:
            return math.inf
        by_level = (results.counters(setting, level=level) for level in objective.levels)
        lengths = (counters.tokens_per_step or math.inf for counters in by_level)
        return self.baseline.score + fmean(map(math.log, lengths))

    @cached_property
    def baseline(self) -> ScoredSetting | None:
        return self.scored(BASELINE_SETTING)

    @property
    def own(self) -> ScoredSetting | None:
        """The user's own deployment, if it has a drafter, was measured and is within the limits."""
        own = self.results.own_candidate
        return self.best_k(own) if own and own.competes else None

    @property
    def best_challenger(self) -> ScoredSetting | None:
        others = (best for candidate, best in self.best_per_candidate() if not candidate.is_own)
        return max(others, key=lambda setting: setting.score, default=None)

    def swept(self, candidate: Candidate) -> list[ScoredSetting]:
        """The candidate's measured values of K, best first."""
        found = (self.scored(Setting(candidate.name, "sweep", k)) for k in candidate.tokens)
        return sorted(filter(None, found), key=lambda setting: -setting.score)

    def best_k(self, candidate: Candidate) -> ScoredSetting | None:
        if candidate.status == "confirmed" and candidate.verified_tokens is not None:
            return self.scored(Setting(candidate.name, "sweep", candidate.verified_tokens))
        swept, own = self.swept(candidate), self.results.own_candidate
        # A fixed K is simpler, so it wins a tie, unless the user has `auto` and would lose it.
        keeps_auto = own is not None and own.tokens == ["auto"]
        preferred = next((one for one in swept if (one.tokens == "auto") == keeps_auto), None)
        return (
            preferred if preferred and self.ties(swept[0], preferred) else next(iter(swept), None)
        )

    def best_per_candidate(self) -> list[tuple[Candidate, ScoredSetting]]:
        competing = (one for one in self.results.candidates if one.competes)
        return [(candidate, best) for candidate in competing if (best := self.best_k(candidate))]

    def winner(self) -> tuple[Candidate, ScoredSetting] | None:
        """The user's own deployment, unless another is clearly faster. None is the baseline.

        Of the others that tie for first, the one that loses the fewest features wins, and then
        the simplest.
        """
        base, own, pairs = self.baseline, self.own, self.best_per_candidate()
        clear = [
            (candidate, best)
            for candidate, best in pairs
            if (base is None or self.beats(best, base))
            and (own is None or self.displaces(best, own))
        ]
        if not clear:
            stays = own is not None and not (base and self.displaces(base, own))
            return next((pair for pair in pairs if pair[0].is_own and stays), None)
        leader = max((setting for _, setting in clear), key=lambda setting: setting.score)
        return min(
            (pair for pair in clear if self.ties(leader, pair[1])),
            key=lambda pair: (
                len(lost_features(self.results.own_candidate, pair[0], pair[1].tokens)),
                pair[0].complexity,
                pair[1].tokens == "auto",
                pair[0].status != "confirmed",
                -pair[1].score,
            ),
        )

    def lacks_data(self) -> bool:
        """Whether the budget has left too little to recommend anything.

        That takes an interval for the user's own deployment, and for the best of the others.
        """
        candidates, own = self.results.candidates, self.results.own_candidate
        if (
            own
            and own.is_unfinished
            and not self.has_interval(Setting(own.name, "sweep", own.tokens[0]))
        ):
            return True
        if not any(one.is_unfinished for one in candidates if not one.is_own):
            return False
        return (best := self.best_challenger) is None or not self.has_interval(best.setting)

    def has_interval(self, setting: Setting) -> bool:
        return self.comparison.half_width(setting, BASELINE_SETTING, self.objective) < math.inf

    def beats(self, one: ScoredSetting, other: ScoredSetting) -> bool:
        if self.objective.ranks_by_rate:  # A rate is held or it is not, so there is no interval.
            return self.objective.counted(one.figures)[0] > self.objective.counted(other.figures)[0]
        return (self.gain(one, other).low or 0) > 1

    def trails(self, one: ScoredSetting, other: ScoredSetting) -> bool:
        """A setting that is far behind after one run gets no second, and so no interval."""
        is_behind = one.score < other.score - TIE_MARGIN
        return self.beats(other, one) or (is_behind and self.gain(one, other).low is None)

    def displaces(self, one: ScoredSetting, own: ScoredSetting) -> bool:
        """A change to production must be both certain and worth making."""
        return self.beats(one, own) and one.score - own.score > TIE_MARGIN

    def ties(self, leader: ScoredSetting, other: ScoredSetting) -> bool:
        return not self.beats(leader, other) and leader.score - other.score < TIE_MARGIN

    def gain(self, one: ScoredSetting, other: ScoredSetting) -> Gain:
        width = self.comparison.half_width(one.setting, other.setting, self.objective)
        gap = one.score - other.score
        if width == math.inf:
            return Gain(value=math.exp(gap), low=None, high=None)
        return Gain(value=math.exp(gap), low=math.exp(gap - width), high=math.exp(gap + width))
