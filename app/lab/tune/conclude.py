"""Sum a finished run up: its points, and the recommendation."""

import math
from collections.abc import Iterator

from .objective import Objective, average
from .ranking import Ranking, ScoredSetting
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
    ranking = Ranking(results, Objective.of(results.settings))
    results.points = list(_points(results, ranking.objective))
    results.drift = math.exp(ranking.baseline_scores[-1] - ranking.baseline_scores[0])
    results.recommendation = _recommendation(ranking)


def describe_gain(gain: Gain) -> str:
    return f"{gain.value:.2f}\u00d7 ({gain.low:.2f} to {gain.high:.2f})"


def _points(results: Results, objective: Objective) -> Iterator[Point]:
    at = {level: Ranking(results, objective.at(level)) for level in objective.levels}

    def point(
        name: str, stage: Stage, tokens: Tokens, level: int, prediction: Figures | None
    ) -> Point:
        runs = [run for run in results.runs_of(name, stage, tokens) if run.concurrency == level]
        figures = [prediction] if prediction else [run.figures for run in runs]
        scores = at[level].objective.scores([{level: one} for one in figures])
        baseline, counters = at[level].baseline, counters_of([] if prediction else runs)
        assert baseline is not None
        gain = at[level].gain(ScoredSetting(name, stage, tokens, scores), baseline)
        return Point(
            candidate=name,
            stage=stage,
            tokens=tokens,
            concurrency=level,
            repeats=0 if prediction else len(runs),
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
                    predictions = predicted[tokens].items()
                    yield from (
                        point(candidate.name, stage, tokens, *prediction)
                        for prediction in predictions
                    )


def _recommendation(ranking: Ranking) -> Recommendation:
    winner, baseline = ranking.winner(), ranking.baseline
    if winner:
        return _for_winner(ranking, *winner)
    if baseline is None:
        sentence = "Nothing keeps to the limit at any concurrency. Raise it, or lower the load."
        return Recommendation(sentence=sentence, candidate=None)
    settings = [setting for _, setting in ranking.best_per_candidate()]
    if best := max(settings, key=lambda setting: setting.score, default=None):
        gain = ranking.gain(best, baseline)
        why = (
            f"the best other setting, {label(best.candidate, best.tokens)}, gives "
            f"{describe_gain(gain)} its {_measure(ranking.objective)}, "
            f"which is {'a tie' if gain.high >= 1 else 'a loss'}"
        )
    else:
        statuses = {one.status for one in ranking.results.candidates}
        why = "no other setting keeps to the limit"
        if not any(one.competes for one in ranking.results.candidates):
            why = f"no candidate is left to compare ({', '.join(sorted(statuses))})"
    level = _level(ranking, baseline)
    sentence = f"Use no drafter{_load(level)}: {why}."
    return Recommendation(sentence=sentence, candidate=BASELINE, tokens=0, concurrency=level)


def _for_winner(ranking: Ranking, candidate: Candidate, best: ScoredSetting) -> Recommendation:
    assert candidate.verification is not None
    gain = ranking.gain(best, ranking.baseline) if ranking.baseline else None
    why = "it keeps to the limit, and no drafter does not"
    if gain:
        why = f"it gives {describe_gain(gain)} the {_measure(ranking.objective)} of no drafter"
    level = _level(ranking, best)
    return Recommendation(
        sentence=f"Use {label(candidate.name, best.tokens)}{_load(level)}: {why}. "
        + _VERIFIED[candidate.verification.verdict],
        candidate=candidate.name,
        tokens=best.tokens,
        speedup=gain,
        concurrency=level,
    )


def _level(ranking: Ranking, setting: ScoredSetting) -> int | None:
    rounds = ranking.results.rounds(setting.candidate, setting.stage, setting.tokens)
    return ranking.objective.counted(rounds)[0] if ranking.objective.limited else None


def _load(level: int | None) -> str:
    return f", with a concurrency of {level}" if level else ""


def _measure(objective: Objective) -> str:
    if objective.latency:
        return "speed per request"
    return "throughput within the limit" if objective.limited else "throughput"
