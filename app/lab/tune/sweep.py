"""Which K of a candidate to measure next. It is worked out from the results, so it can resume."""

import math
from collections.abc import Sequence

from ..client.counters import Counters
from .objective import Objective, average
from .predict import StepCostLine
from .ranking import Ranking
from .results import Candidate, Figures, Omitted, Results, Run, Tokens

# A K is pruned if its predicted score trails the best by more than this, beyond the noise. The
# prediction errs by a median 3%, and two starts of one engine differ by as much again.
_PRUNE_MARGIN, _PRUNE_MARGIN_ACROSS_ENGINES = 0.05, 0.10
CONTENDERS = 2


class KSweep:
    """The smallest and largest K, the unpruned values between, `auto`, and repeats of the best."""

    def __init__(self, results: Results, candidate: Candidate) -> None:
        self._results, self._candidate = results, candidate
        self._objective = Objective.of(results.settings)
        self._fixed = [tokens for tokens in candidate.tokens if tokens != "auto"]

    def next(self) -> Tokens | None:
        for tokens in (self._fixed[0], self._fixed[-1]):
            if not self.repeats(tokens):
                return tokens
        ranking = Ranking(self._results, self._objective)
        threshold = self._prune_threshold(ranking)
        predictions = {k: self._predicted_score(k) for k in self._fixed if not self.repeats(k)}
        if unpruned := [k for k in predictions if predictions[k] > threshold]:
            return max(unpruned, key=predictions.__getitem__)
        if "auto" in self._candidate.tokens and not self.repeats("auto"):
            return "auto"
        # The contender with fewer repeats goes first, so that they alternate.
        due = [
            setting
            for setting in ranking.swept(self._candidate)[:CONTENDERS]
            if setting.score > threshold and len(setting.scores) < self._results.settings.repeats
        ]
        return min(due, key=lambda setting: len(setting.scores)).tokens if due else None

    def repeats(self, tokens: Tokens) -> int:
        return len(self._results.rounds(self._candidate.name, "sweep", tokens))

    def omitted(self) -> list[Omitted]:
        left = [tokens for tokens in self._candidate.tokens if not self.repeats(tokens)]
        if self._fixed[0] in left or self._fixed[-1] in left:
            return [Omitted(tokens=tokens, reason="out of time") for tokens in left]
        threshold = self._prune_threshold(Ranking(self._results, self._objective))
        return [
            Omitted(tokens=tokens, reason="pruned", predicted=self._predicted(tokens))
            if tokens != "auto" and self._predicted_score(tokens) <= threshold
            else Omitted(tokens=tokens, reason="out of time")
            for tokens in left
        ]

    def _prune_threshold(self, ranking: Ranking) -> float:
        others = [ranking.baseline, *(setting for _, setting in ranking.best_per_candidate())]
        thresholds = [one.score - _PRUNE_MARGIN for one in ranking.swept(self._candidate)]
        thresholds += [one.score - _PRUNE_MARGIN_ACROSS_ENGINES for one in others if one]
        return max(thresholds, default=-math.inf) - ranking.noise[0]

    def _predicted_score(self, tokens: int) -> float:
        if self._candidate.looks_up:  # Lookup drafts exceed K, so the prediction does not hold.
            return math.inf
        scores = self._objective.scores(
            [self._predicted(tokens)], slack=_PRUNE_MARGIN_ACROSS_ENGINES
        )
        return scores[0] if scores else -math.inf

    def _predicted(self, tokens: int) -> dict[int, Figures]:
        return {level: self._line(level).at(tokens) for level in self._objective.levels}

    def _line(self, level: int) -> StepCostLine:
        first, last = self._fixed[0], self._fixed[-1]
        low, high = (
            [
                r
                for r in self._results.runs_of(self._candidate.name, "sweep", k)
                if r.concurrency == level
            ]
            for k in (first, last)
        )
        counters = counters_of(high)
        accepted = [
            count / max(1, counters.decode_steps) for count in counters.accepted_by_position
        ]
        a, b = (average([run.figures for run in runs]) for runs in (low, high))
        return StepCostLine((first, a), (last, b), accepted)


def counters_of(runs: Sequence[Run]) -> Counters:
    return sum((Counters(**run.counters) for run in runs), Counters())  # type: ignore[arg-type]
