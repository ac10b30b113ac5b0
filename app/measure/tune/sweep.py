"""Which values of K take turns in a candidate's next round. It follows from the results alone."""

import math
from collections.abc import Sequence

from ..client.counters import Counters
from .comparison import NO_DRAFTER, Setting
from .objective import ByLevel
from .predict import StepCostLine
from .ranking import TIE_MARGIN, Ranking, ScoredSetting
from .results import Candidate, Level, Omitted, Results, Run, Tokens

# A K is pruned if its predicted score trails the best by more than this, beyond the noise. The
# prediction errs by a median 3%, and two starts of one engine differ by as much again.
_PRUNE_MARGIN, _PRUNE_MARGIN_ACROSS_ENGINES = 0.05, 0.10
# Each new K improves the prediction for its neighbours, so only a few join in one round.
_NEW_IN_A_ROUND = 2
# The settings that are repeated: at most so many, within so much of the leader.
_CONTENDERS, _CLOSE_MARGIN = 3, 0.04


class KSweep:
    """The smallest and largest K, then the unpruned others, then repeats of the closest.

    It is a snapshot. Every round has K=0 or a K of an earlier round, which links it to the rest.
    """

    def __init__(self, results: Results, candidate: Candidate, resumption: int) -> None:
        self._results, self._candidate, self._resumption = results, candidate, resumption
        self._ranking = Ranking.of(results)
        self._swept = self._ranking.swept(candidate)
        self._fixed = [tokens for tokens in candidate.tokens if tokens != "auto"]
        self._measured = {
            tokens: figures
            for tokens in candidate.tokens
            if (figures := self._ranking.comparison.figures(self._setting(tokens)))
        }
        self._unmeasured = [tokens for tokens in candidate.tokens if tokens not in self._measured]
        # Lookup drafts exceed K, and a queue is not linear, so there the prediction does not hold.
        self._predicts = not candidate.looks_up and not results.settings.open_requests

    def next_round(self) -> list[Tokens]:
        """Most needed first, and empty once the sweep is over."""
        if not self._candidate.steered:
            due = not self._measured or self._repeats_due() or self.is_stranded()
            return list(self._candidate.tokens) if due or self.gain_is_in_doubt() else []
        if ends := [k for k in self._ends() if k in self._unmeasured]:
            return [0, *(ends if self._predicts else self._unmeasured)]
        new = self._unpruned()
        if new and len(self._measured) == len(self._ends()):
            return [0, *new]
        if (due := self._repeats_due()) or new:
            chosen = [*dict.fromkeys([*(one.tokens for one in self._swept[:1]), *new, *due])]
            return chosen if len(chosen) > 1 and self._leads_widely() else [0, *chosen]
        if self.gain_is_in_doubt() or self.is_stranded():
            return [0, self._swept[0].tokens if self._swept else self._fixed[0]]
        return []

    def omitted(self) -> list[Omitted]:
        if not self._predicts or any(k in self._unmeasured for k in self._ends()):
            return [Omitted(tokens=tokens, reason="out of time") for tokens in self._unmeasured]
        return list(map(self._omitted, self._unmeasured))

    def _omitted(self, tokens: Tokens) -> Omitted:
        if self._predicted_score(tokens) > self._threshold():
            return Omitted(tokens=tokens, reason="out of time")
        predicted = {int(level): figures for level, figures in self._predicted(tokens).items()}
        return Omitted(tokens=tokens, reason="pruned", predicted=predicted)

    def _setting(self, tokens: Tokens) -> Setting:
        return Setting(self._candidate.name, "sweep", tokens)

    def _ends(self) -> list[Tokens]:
        return list(dict.fromkeys([self._fixed[0], self._fixed[-1]]))

    def _unpruned(self) -> list[Tokens]:
        if not self._predicts:
            return self._unmeasured
        scores = {tokens: self._predicted_score(tokens) for tokens in self._unmeasured}
        threshold = self._threshold()
        ranked = sorted((k for k in scores if scores[k] > threshold), key=lambda k: -scores[k])
        fixed = [k for k in ranked if k != "auto"][:_NEW_IN_A_ROUND]
        return [*fixed, *(k for k in ranked if k == "auto")]

    def _repeats_due(self) -> list[Tokens]:
        """The leader and those close to it, until the leader has had its repeats."""
        if not self._swept:
            return []
        leader, *others = self._swept
        if leader.repeats >= self._results.settings.repeats or leader.score < self._threshold():
            return []
        floor = leader.score - self._widened(_CLOSE_MARGIN)
        # `auto` loses a tie, so it contends only while it leads.
        close = [one for one in others if one.score >= floor and one.tokens != "auto"]
        return [one.tokens for one in [leader, *close][:_CONTENDERS]]

    def _rivals(self) -> list[ScoredSetting]:
        others = self._ranking.best_per_candidate()
        rivals = [best for candidate, best in others if candidate is not self._candidate]
        return [one for one in (self._ranking.baseline, *rivals) if one]

    def _leads_widely(self) -> bool:
        """Then only its own values of K are left to compare, which takes no run at K=0."""
        best = max((one.score for one in self._rivals()), default=math.inf)
        return bool(self._swept) and self._swept[0].score > best + _PRUNE_MARGIN_ACROSS_ENGINES

    def gain_is_in_doubt(self) -> bool:
        """A leader that seems to beat no drafter gets up to twice the repeats to show it."""
        baseline = self._ranking.baseline
        if not self._swept or not baseline:
            return False
        leader = self._swept[0]
        return (
            all(leader.score > one.score for one in self._rivals())
            and leader.score > baseline.score + TIE_MARGIN
            and not self._ranking.beats(leader, baseline)
            and leader.repeats < 2 * self._results.settings.repeats
        )

    def is_stranded(self) -> bool:
        """It was interrupted before no drafter had run, so it cannot be compared with that."""
        comparison = self._ranking.comparison
        own = comparison.resumptions(comparison.reference(self._setting(self._fixed[0])))
        comparable = {self._resumption, *comparison.resumptions(NO_DRAFTER)}
        return bool(own) and comparable.isdisjoint(own)

    def _threshold(self) -> float:
        margins = [(one, _PRUNE_MARGIN) for one in self._swept[:1]]
        margins += [(one, _PRUNE_MARGIN_ACROSS_ENGINES) for one in self._rivals()]
        return max((one.score - self._widened(by) for one, by in margins), default=-math.inf)

    def _widened(self, margin: float) -> float:
        """Independent errors add up as squares."""
        return math.hypot(margin, self._ranking.noise)

    def _predicted_score(self, tokens: Tokens) -> float:
        objective = self._ranking.objective
        score = objective.score(self._predicted(tokens), slack=_PRUNE_MARGIN_ACROSS_ENGINES)
        return -math.inf if score is None else score

    def _predicted(self, tokens: Tokens) -> ByLevel:
        levels, comparison = self._ranking.objective.levels, self._ranking.comparison
        if tokens != "auto":
            return {level: self._line(tokens, level).at(tokens) for level in levels}
        # `auto` does about as well as the best K at each load, which may be 0.
        idle = comparison.figures(comparison.reference(self._setting(self._fixed[0])))
        options = [self._measured.get(k) or self._predicted(k) for k in self._fixed]
        options += [idle] if idle else []
        at = self._ranking.objective.at
        return {
            level: max(options, key=lambda one: at(level).score(one) or 0)[level]
            for level in levels
        }

    def _line(self, tokens: int, level: Level) -> StepCostLine:
        """Through the nearest values that were measured."""
        measured = [k for k in self._fixed if k in self._measured]
        low, high = max(k for k in measured if k < tokens), min(k for k in measured if k > tokens)
        runs = self._results.runs_of(self._candidate.name, "sweep", high)
        counters = counters_of([run for run in runs if run.level == level])
        accepted = [
            count / max(1, counters.decode_steps) for count in counters.accepted_by_position
        ]
        below, above = (self._measured[k][level] for k in (low, high))
        return StepCostLine((low, below), (high, above), accepted)


def counters_of(runs: Sequence[Run]) -> Counters:
    return sum((Counters(**run.counters) for run in runs), Counters())  # type: ignore[arg-type]


def drafted_share(counters: Counters) -> float | None:
    """Of the decode steps. Both are counted for each request."""
    return min(1, counters.drafts / counters.decode_steps) if counters.decode_steps else None
