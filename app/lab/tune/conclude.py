"""Sum a finished run up: its points, and the recommendation."""

import math
from collections.abc import Iterator

from .objective import Objective, average
from .ranking import Standing, Standings
from .results import (
    BASELINE,
    Candidate,
    Figures,
    Gain,
    Point,
    Recommendation,
    Results,
    Stage,
    Tokens,
    label,
)
from .sweep import counters_of

_SAME = Gain(value=1, low=1, high=1)
_VERIFIED = {
    "passes": "Its output passed verification.",
    "inconclusive": "Its verification was inconclusive, so read the report before you deploy it.",
}


def conclude(results: Results) -> None:
    standings = Standings(results, Objective.of(results.settings))
    results.points = list(_points(results, standings.objective))
    results.drift = math.exp(standings.visits[-1] - standings.visits[0])
    results.recommendation = _recommendation(standings)


def describe_gain(gain: Gain) -> str:
    return f"{gain.value:.2f}\u00d7 ({gain.low:.2f} to {gain.high:.2f})"


def _points(results: Results, objective: Objective) -> Iterator[Point]:
    at = {level: Standings(results, objective.at(level)) for level in objective.levels}

    def point(name: str, stage: Stage, tokens: Tokens, level: int, guess: Figures | None) -> Point:
        runs = [run for run in results.runs_of(name, stage, tokens) if run.concurrency == level]
        figures = [guess] if guess else [run.figures for run in runs]
        scores = at[level].objective.scores([{level: one} for one in figures])
        baseline, counters = at[level].baseline, counters_of([] if guess else runs)
        assert baseline is not None
        gain = at[level].gain(Standing(name, stage, tokens, scores), baseline)
        return Point(
            candidate=name,
            stage=stage,
            tokens=tokens,
            concurrency=level,
            repeats=0 if guess else len(runs),
            figures=average(figures),
            speedup=_SAME if stage == "baseline" else gain,
            within_limits=objective.allows(average(figures)),
            acceptance_rate=counters.acceptance_rate,
            tokens_per_step=counters.tokens_per_step,
            prefix_cache_hit_rate=counters.prefix_cache_hit_rate,
            acceptance_by_position=counters.acceptance_by_position,
        )

    yield from (point(BASELINE, "baseline", 0, level, None) for level in at)
    stages: tuple[Stage, ...] = ("sweep", "confirm")
    for candidate in results.candidates:
        predicted = {one.tokens: one.predicted for one in candidate.omitted if one.predicted}
        for stage in stages:
            for tokens in candidate.tokens:
                if results.rounds(candidate.name, stage, tokens):
                    yield from (point(candidate.name, stage, tokens, level, None) for level in at)
                elif stage == "sweep" and tokens in predicted:
                    guesses = predicted[tokens].items()
                    yield from (point(candidate.name, stage, tokens, *guess) for guess in guesses)


def _recommendation(standings: Standings) -> Recommendation:
    winner, baseline = standings.winner(), standings.baseline
    if winner:
        return _for_winner(standings, *winner)
    if baseline is None:
        sentence = "Nothing keeps to the limit at any concurrency. Raise it, or lower the load."
        return Recommendation(sentence=sentence, candidate=None)
    finalists = [standing for _, standing in standings.finalists()]
    if best := max(finalists, key=lambda standing: standing.score, default=None):
        gain = standings.gain(best, baseline)
        why = (
            f"the best other setting, {label(best.candidate, best.tokens)}, gives "
            f"{describe_gain(gain)} its {_measure(standings.objective)}, "
            f"which is {'a tie' if gain.high >= 1 else 'a loss'}"
        )
    else:
        statuses = {one.status for one in standings.results.candidates}
        why = "no other setting keeps to the limit"
        if not any(one.competes for one in standings.results.candidates):
            why = f"no candidate is left to compare ({', '.join(sorted(statuses))})"
    level = _level(standings, baseline)
    sentence = f"Use no drafter{_load(level)}: {why}."
    return Recommendation(sentence=sentence, candidate=BASELINE, tokens=0, concurrency=level)


def _for_winner(standings: Standings, candidate: Candidate, best: Standing) -> Recommendation:
    assert candidate.verification is not None
    gain = standings.gain(best, standings.baseline) if standings.baseline else None
    why = "it keeps to the limit, and no drafter does not"
    if gain:
        why = f"it gives {describe_gain(gain)} the {_measure(standings.objective)} of no drafter"
    level = _level(standings, best)
    return Recommendation(
        sentence=f"Use {label(candidate.name, best.tokens)}{_load(level)}: {why}. "
        + _VERIFIED[candidate.verification.verdict],
        candidate=candidate.name,
        tokens=best.tokens,
        speedup=gain,
        concurrency=level,
    )


def _level(standings: Standings, standing: Standing) -> int | None:
    rounds = standings.results.rounds(standing.candidate, standing.stage, standing.tokens)
    return standings.objective.counted(rounds)[0] if standings.objective.limited else None


def _load(level: int | None) -> str:
    return f", with a concurrency of {level}" if level else ""


def _measure(objective: Objective) -> str:
    if objective.latency:
        return "speed per request"
    return "throughput within the limit" if objective.limited else "throughput"
