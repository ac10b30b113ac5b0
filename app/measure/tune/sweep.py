"""Choose the values of K for a candidate's next round, and prune those that cannot win."""

import math
from collections.abc import Mapping, Sequence

from .objective import ByLevel
from .ranking import TIE_MARGIN, Ranking, ScoredSetting
from .results import BASELINE_SETTING, Candidate, Figures, K, Level, Omitted, Results, Setting
from .schedule import MIN_IN_A_ROUND

# A K is pruned if its predicted score trails the best by more than this, beyond the noise. The
# prediction errs by a median 3%, and two starts of one engine differ by as much again.
_PRUNE_MARGIN, _PRUNE_MARGIN_ACROSS_ENGINES = 0.05, 0.10
# Each new K improves the prediction for its neighbours, so only a few join in one round.
_NEW_IN_A_ROUND = 2
# At most this many settings are repeated, and only those within this margin of the leader.
_CONTENDERS, _CLOSE_MARGIN = 3, 0.04


class KSweep:
    """A snapshot of one candidate's sweep, so make a new one after a round.

    A sweep measures the smallest and the largest K, then the values between them that are not
    pruned, and then repeats the best few. Every round has K=0 or a K of an earlier round, so that
    it can be compared with the other rounds.
    """

    def __init__(self, results: Results, candidate: Candidate, resumption: int) -> None:
        self._results, self._candidate, self._resumption = results, candidate, resumption
        self._ranking = Ranking.of(results)
        self._swept = self._ranking.swept(candidate)
        self._fixed = [k for k in candidate.tokens if k != "auto"]
        self._measured = {
            k: figures
            for k in candidate.tokens
            if (figures := self._ranking.comparison.figures(self._setting(k)))
        }
        self._unmeasured = [k for k in candidate.tokens if k not in self._measured]
        # The prediction fails with the lookup, whose drafts exceed K, and where requests queue.
        self._predicts = bool(self._fixed) and not (
            candidate.looks_up or results.settings.open_requests
        )

    def next_round(self) -> list[K]:
        """The most needed value comes first. The list is empty once the sweep is over."""
        if not self._candidate.steered:
            due = not self._measured or self._repeats_due() or self.lacks_baseline()
            return list(self._candidate.tokens) if due or self.is_unsettled() else []
        if ends := [k for k in self._ends() if k in self._unmeasured]:
            return [0, *(ends if self._predicts else self._unmeasured)]
        new = self._unpruned()
        if new and len(self._measured) == len(self._ends()):
            return [0, *new]
        if (due := self._repeats_due()) or new:
            chosen = [*dict.fromkeys([*(one.tokens for one in self._swept[:1]), *new, *due])]
            return chosen if len(chosen) > 1 and self._leads_widely() else [0, *chosen]
        if self.is_unsettled() or self.lacks_baseline():
            return [0, self._best_k()]
        return []

    def round_for_an_interval(self) -> list[K]:
        """On a tight budget this comes first, since nothing is recommended without an interval."""
        best, challenger = self._ranking.best_k(self._candidate), self._ranking.best_challenger
        if best is None or best.repeats >= 2 * self._results.settings.repeats:
            return []
        counts = self._candidate.is_own or challenger is None or best.score >= challenger.score
        is_timed = (
            self._ranking.has_interval(best.setting) if self._ranking.baseline else best.repeats > 1
        )
        return [*[0] * self._candidate.steered, best.tokens] if counts and not is_timed else []

    def least_of(self, values: Sequence[K]) -> int:
        """How many of a round's first values it takes to compare two, and to add a new one."""
        new = next((n for n, k in enumerate(values, 1) if k and k in self._unmeasured), 0)
        return min(len(values), max(new, MIN_IN_A_ROUND))

    def _best_k(self) -> K:
        best = self._ranking.best_k(self._candidate)
        return best.tokens if best else self._ends()[0]

    def omitted(self) -> list[Omitted]:
        if not self._predicts or any(k in self._unmeasured for k in self._ends()):
            return [Omitted(tokens=k, reason="out of time") for k in self._unmeasured]
        return list(map(self._omitted, self._unmeasured))

    def _omitted(self, k: K) -> Omitted:
        if self._predicted_score(k) > self._threshold():
            return Omitted(tokens=k, reason="out of time")
        predicted = {int(level): figures for level, figures in self._predicted(k).items()}
        return Omitted(tokens=k, reason="pruned", predicted=predicted)

    def _setting(self, k: K) -> Setting:
        return Setting(self._candidate.name, "sweep", k)

    def _ends(self) -> list[K]:
        values = self._fixed or self._candidate.tokens
        return list(dict.fromkeys([values[0], values[-1]]))

    def _unpruned(self) -> list[K]:
        """The most promising of the values that have not been measured."""
        if not self._predicts:
            return self._unmeasured
        scores = {k: self._predicted_score(k) for k in self._unmeasured}
        threshold = self._threshold()
        ranked = sorted((k for k in scores if scores[k] > threshold), key=lambda k: -scores[k])
        fixed = [k for k in ranked if k != "auto"][:_NEW_IN_A_ROUND]
        return [*fixed, *(k for k in ranked if k == "auto")]

    def _repeats_due(self) -> list[K]:
        """The leader and those close to it, until the leader has had its repeats."""
        if not self._swept:
            return []
        leader, *others = self._swept
        trails = leader.score < self._threshold() and not self._candidate.is_own
        if leader.repeats >= self._results.settings.repeats or trails:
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
        """If it does, only its own values of K are left to compare, which needs no K=0."""
        best = max((one.score for one in self._rivals()), default=math.inf)
        return bool(self._swept) and self._swept[0].score > best + _PRUNE_MARGIN_ACROSS_ENGINES

    def is_unsettled(self) -> bool:
        """Whether its best K needs more runs, of which it gets up to twice the repeats."""
        ranking, candidate = self._ranking, self._candidate
        best, baseline = ranking.best_k(candidate), ranking.baseline
        if not best or not baseline or best.repeats >= 2 * self._results.settings.repeats:
            return False
        challenger = ranking.best_challenger
        # One that is level with the leader may win the tie, which it cannot without an interval.
        leads = challenger is None or best.score >= challenger.score - TIE_MARGIN
        if not (leads or candidate.is_own):
            return False
        if best.is_unexplained or not ranking.has_interval(best.setting):
            return True
        # It seems to beat what it would replace, but the interval does not show that yet.
        replaced = [baseline, *filter(None, [None if candidate.is_own else ranking.own])]
        seems_to = all(best.score > one.score + TIE_MARGIN for one in replaced)
        return seems_to and not all(ranking.beats(best, one) for one in replaced)

    def lacks_baseline(self) -> bool:
        """Whether every earlier resumption that measured it ended before the baseline ran."""
        comparison = self._ranking.comparison
        own = comparison.resumptions(comparison.reference(self._setting(self._ends()[0])))
        comparable = {self._resumption, *comparison.resumptions(BASELINE_SETTING)}
        return bool(own) and comparable.isdisjoint(own)

    def _threshold(self) -> float:
        """The score below which a value of K is pruned."""
        margins = [(one, _PRUNE_MARGIN) for one in self._swept[:1]]
        margins += [(one, _PRUNE_MARGIN_ACROSS_ENGINES) for one in self._rivals()]
        return max((one.score - self._widened(by) for one, by in margins), default=-math.inf)

    def _widened(self, margin: float) -> float:
        """Add the noise to a margin. They are independent errors, so their squares add."""
        noise, _ = self._ranking.comparison.noise(self._ranking.objective)
        return math.hypot(margin, noise)

    def _predicted_score(self, k: K) -> float:
        objective = self._ranking.objective
        score = objective.score(self._predicted(k), slack=_PRUNE_MARGIN_ACROSS_ENGINES)
        return -math.inf if score is None else score

    def _predicted(self, k: K) -> ByLevel:
        levels, comparison = self._ranking.objective.levels, self._ranking.comparison
        if k != "auto":
            return {level: self._predicted_at(k, level) for level in levels}
        # `auto` does about as well as the best K at each level, which may be 0.
        at_k0 = comparison.figures(comparison.reference(self._setting(self._fixed[0])))
        options = [self._measured.get(one) or self._predicted(one) for one in self._fixed]
        options += [at_k0] if at_k0 else []
        at = self._ranking.objective.at
        return {
            level: max(options, key=lambda one: at(level).score(one) or 0)[level]
            for level in levels
        }

    def _predicted_at(self, k: int, level: Level) -> Figures:
        measured = {one: self._measured[one][level] for one in self._fixed if one in self._measured}
        above = min(one for one in measured if one > k)
        counters = self._results.counters(self._setting(above), level=level)
        steps = max(1, counters.decode_steps)
        return predict(k, measured, [count / steps for count in counters.accepted_by_position])


def predict(k: int, measured: Mapping[int, Figures], accepted: Sequence[float]) -> Figures:
    """Predict the figures at `k` from the nearest measured values below and above it.

    A step's cost is close to a straight line in K. `accepted` has the tokens accepted per decode
    step at each position, at the value above. That gives the acceptance length at any smaller K,
    since a shorter draft is the start of a longer one.
    """
    low, high = max(one for one in measured if one < k), min(one for one in measured if one > k)
    a, b = measured[low], measured[high]
    length = {one: 1 + sum(accepted[:one]) for one in (low, k, high)}

    def between(x: float, y: float) -> float:
        return x + (y - x) * (k - low) / (high - low)

    def per_token(x: float, y: float) -> float:
        return between(x * length[low], y * length[high]) / length[k]

    # Prefill takes as long at any K, so it is no part of a step's cost.
    prefill = between(*(one.waiting_share / one.tokens_per_second for one in (a, b)))
    decode = per_token(*((1 - one.waiting_share) / one.tokens_per_second for one in (a, b)))
    return Figures(
        tokens_per_second=1 / (prefill + decode),
        token_ms=per_token(a.token_ms, b.token_ms),
        token_ms_p95=per_token(a.token_ms_p95, b.token_ms_p95),
        first_token_ms=between(a.first_token_ms, b.first_token_ms),
        first_token_ms_p95=between(a.first_token_ms_p95, b.first_token_ms_p95),
        waiting_share=prefill / (prefill + decode),
    )
