"""Which K of a candidate to measure next. It is worked out from the results, so it can resume."""

import math
from collections.abc import Sequence

from ..client.counters import Counters
from .objective import Objective, average
from .predict import Line
from .ranking import Standings
from .results import Candidate, Figures, Omitted, Results, Run, Tokens

# How far behind the best a setting may seem, beyond the noise, and still be worth a run. The line
# errs by a median 3%, and two starts of one engine differ by as much again.
_HOPE, _HOPE_ACROSS_ENGINES = 0.05, 0.10
CONTENDERS = 2


class Sweep:
    """The two ends, then the hopeful values between them, then `auto`, then repeats of the best."""

    def __init__(self, results: Results, candidate: Candidate) -> None:
        self._results, self._candidate = results, candidate
        self._objective = Objective.of(results.settings)
        self._fixed = [tokens for tokens in candidate.tokens if tokens != "auto"]

    def next(self) -> Tokens | None:
        for tokens in (self._fixed[0], self._fixed[-1]):
            if not self.repeats(tokens):
                return tokens
        standings = Standings(self._results, self._objective)
        bar = self._bar(standings)
        hopes = {k: self._hope(k) for k in self._fixed if not self.repeats(k)}
        if hopeful := [k for k in hopes if hopes[k] > bar]:
            return max(hopeful, key=hopes.__getitem__)
        if "auto" in self._candidate.tokens and not self.repeats("auto"):
            return "auto"
        # The one with fewer repeats goes first, so the two take turns.
        wanting = [
            standing
            for standing in standings.swept(self._candidate)[:CONTENDERS]
            if standing.score > bar and len(standing.scores) < self._results.settings.repeats
        ]
        return min(wanting, key=lambda standing: len(standing.scores)).tokens if wanting else None

    def repeats(self, tokens: Tokens) -> int:
        return len(self._results.rounds(self._candidate.name, "sweep", tokens))

    def omitted(self) -> list[Omitted]:
        left = [tokens for tokens in self._candidate.tokens if not self.repeats(tokens)]
        if self._fixed[0] in left or self._fixed[-1] in left:
            return [Omitted(tokens=tokens, reason="out of time") for tokens in left]
        bar = self._bar(Standings(self._results, self._objective))
        return [
            Omitted(tokens=tokens, reason="pruned", predicted=self._predicted(tokens))
            if tokens != "auto" and self._hope(tokens) <= bar
            else Omitted(tokens=tokens, reason="out of time")
            for tokens in left
        ]

    def _bar(self, standings: Standings) -> float:
        others = [standings.baseline, *(standing for _, standing in standings.finalists())]
        bars = [one.score - _HOPE for one in standings.swept(self._candidate)]
        bars += [one.score - _HOPE_ACROSS_ENGINES for one in others if one]
        return max(bars, default=-math.inf) - standings.noise[0]

    def _hope(self, tokens: int) -> float:
        if self._candidate.looks_up:  # Its drafts are longer than K, so the line does not hold.
            return math.inf
        scores = self._objective.scores([self._predicted(tokens)], slack=_HOPE_ACROSS_ENGINES)
        return scores[0] if scores else -math.inf

    def _predicted(self, tokens: int) -> dict[int, Figures]:
        return {level: self._line(level).at(tokens) for level in self._objective.levels}

    def _line(self, level: int) -> Line:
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
        return Line((first, a), (last, b), accepted)


def counters_of(runs: Sequence[Run]) -> Counters:
    return sum((Counters(**run.counters) for run in runs), Counters())  # type: ignore[arg-type]
