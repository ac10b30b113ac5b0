"""How the settings compare, how sure that is, and which one wins."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import mean, variance

from ..intervals import t_quantile
from .objective import Objective
from .results import BASELINE, Candidate, Gain, Results, Stage, Tokens


@dataclass(frozen=True)
class ScoredSetting:
    candidate: str
    stage: Stage
    tokens: Tokens
    # One for each repeat.
    scores: list[float]

    @property
    def score(self) -> float:
        return mean(self.scores)


@dataclass(frozen=True)
class Ranking:
    """A snapshot of the runs so far. It caches its statistics, so make a new one after a run."""

    results: Results
    objective: Objective

    def of(self, candidate: str, stage: Stage, tokens: Tokens) -> ScoredSetting | None:
        """None if the setting was not measured, or breaks the limit at every concurrency."""
        scores = self.objective.scores(self.results.rounds(candidate, stage, tokens))
        return ScoredSetting(candidate, stage, tokens, scores) if scores else None

    @cached_property
    def baseline(self) -> ScoredSetting | None:
        return self.of(BASELINE, "baseline", 0)

    def swept(self, candidate: Candidate) -> list[ScoredSetting]:
        """The candidate's measured values of K, best first."""
        found = (self.of(candidate.name, "sweep", tokens) for tokens in candidate.tokens)
        return sorted(filter(None, found), key=lambda setting: -setting.score)

    def best_k(self, candidate: Candidate) -> ScoredSetting | None:
        """A sweep's maximum is biased upwards, so the score of a fresh start replaces it."""
        if confirming := self.results.runs_of(candidate.name, "confirm"):
            tokens = confirming[0].tokens
            stage: Stage = "confirm" if candidate.status == "confirmed" else "sweep"
            return self.of(candidate.name, stage, tokens)
        swept = self.swept(candidate)
        if len(swept) > 1 and swept[0].tokens == "auto" and not self.beats(swept[0], swept[1]):
            return swept[1]  # A fixed K is simpler.
        return next(iter(swept), None)

    def best_per_candidate(self) -> list[tuple[Candidate, ScoredSetting]]:
        alive = (c for c in self.results.candidates if c.competes)
        return [(candidate, best) for candidate in alive if (best := self.best_k(candidate))]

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
            (pair for pair in clear if not self.beats(leader, pair[1])),
            key=lambda pair: (
                pair[0].complexity,
                pair[1].tokens == "auto",
                pair[0].status != "confirmed",
                -pair[1].score,
            ),
        )

    def beats(self, one: ScoredSetting, other: ScoredSetting) -> bool:
        return self.gain(one, other).low > 1

    def gain(self, one: ScoredSetting, other: ScoredSetting) -> Gain:
        deviation, degrees = self.noise
        error = deviation * math.sqrt(1 / len(one.scores) + 1 / len(other.scores))
        width = t_quantile(max(1, degrees)) * error
        if (one.candidate, one.stage) != (other.candidate, other.stage):
            # Two engines run at different times, so allow for the baseline's drift.
            width += (max(self.baseline_scores) - min(self.baseline_scores)) / 2
        gap = one.score - other.score
        return Gain(value=math.exp(gap), low=math.exp(gap - width), high=math.exp(gap + width))

    @cached_property
    def noise(self) -> tuple[float, int]:
        """The pooled standard deviation of one repeat's score, and its degrees of freedom."""
        groups = [scores for scores in self._groups() if len(scores) > 1]
        degrees = sum(len(scores) - 1 for scores in groups)
        squares = sum(variance(scores) * (len(scores) - 1) for scores in groups)
        return math.sqrt(squares / max(1, degrees)), degrees

    @cached_property
    def baseline_scores(self) -> list[float]:
        """The baseline's mean score in each pass, which is one start of its engine."""
        return list(map(mean, self._baseline_passes()))

    def _baseline_passes(self) -> Iterator[list[float]]:
        scores, size = self._scores(BASELINE, "baseline", 0), self.results.settings.baseline_repeats
        return (scores[first : first + size] for first in range(0, len(scores), size))

    def _groups(self) -> Iterator[list[float]]:
        yield from self._baseline_passes()
        for setting in {(run.candidate, run.stage, run.tokens) for run in self.results.runs}:
            if setting[1] != "baseline":
                yield self._scores(*setting)

    def _scores(self, candidate: str, stage: Stage, tokens: Tokens) -> list[float]:
        """A setting that breaks the limit still shows how noisy the machine is."""
        rounds, objective = self.results.rounds(candidate, stage, tokens), self.objective
        return objective.scores(rounds) or objective.at(*objective.levels).scores(rounds)
