"""Sum a finished run up: its points, and the recommendation."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from .comparison import NO_DRAFTER, Setting
from .objective import ByLevel, Objective
from .ranking import Ranking, ScoredSetting
from .results import BASELINE, Candidate, Gain, Point, Recommendation, Results, Run, label
from .sweep import counters_of, drafted_share

_SAME = Gain(value=1, low=1, high=1)
_VERIFIED = {
    "passes": "Its output passed verification.",
    "inconclusive": "Its verification was inconclusive, so read the report before you deploy it.",
}


def conclude(results: Results) -> None:
    ranking = Ranking.of(results)
    results.points = list(_points(ranking))
    results.drift = ranking.comparison.drift(ranking.objective)
    results.recommendation = _recommendation(ranking)


def describe_gain(gain: Gain) -> str:
    return f"{gain.value:.2f}\u00d7 ({gain.low:.2f} to {gain.high:.2f})"


def _points(ranking: Ranking) -> Iterator[Point]:
    comparison = ranking.comparison
    settings = [NO_DRAFTER]
    predicted: dict[Setting, ByLevel] = {}
    for candidate in ranking.results.candidates:
        settings += [Setting(candidate.name, "sweep", tokens) for tokens in candidate.tokens]
        settings += [Setting(candidate.name, "confirm", tokens) for tokens in candidate.tokens]
        for one in candidate.omitted:
            predicted[Setting(candidate.name, "sweep", one.tokens)] = dict(one.predicted.items())
    for setting in settings:
        if figures := comparison.figures(setting) or predicted.get(setting):
            yield from _points_of(ranking, setting, figures)


def _points_of(ranking: Ranking, setting: Setting, figures: ByLevel) -> Iterator[Point]:
    results, repeats = ranking.results, ranking.comparison.rounds_of(setting)
    own = _undrafted_runs(results) if setting == NO_DRAFTER else results.runs_of(*setting)
    for level in ranking.objective.levels:
        at = replace(ranking, objective=ranking.objective.at(level))
        baseline, score = at.baseline, at.objective.score(figures)
        assert baseline is not None
        assert score is not None
        gain = at.gain(ScoredSetting(setting, figures, score, repeats), baseline)
        counters = counters_of([run for run in own if run.level == level])
        load = next(run for run in results.counted_runs() if run.level == level)
        yield Point(
            **setting._asdict(),
            **load.model_dump(include={"concurrency", "pace", "rate"}),
            repeats=repeats,
            figures=figures[level],
            speedup=_SAME if setting == NO_DRAFTER else gain,
            within_limits=ranking.objective.allows(figures[level]),
            acceptance_rate=counters.acceptance_rate,
            tokens_per_step=counters.tokens_per_step,
            prefix_cache_hit_rate=counters.prefix_cache_hit_rate,
            acceptance_by_position=counters.acceptance_by_position,
            drafted_share=drafted_share(counters),
        )


def _undrafted_runs(results: Results) -> list[Run]:
    return [
        run
        for run in results.counted_runs()
        if run.stage == "baseline"
        or (run.tokens == 0 and run.start is not None and results.starts[run.start].k0_is_baseline)
    ]


def _recommendation(ranking: Ranking) -> Recommendation:
    winner, baseline, results = ranking.winner(), ranking.baseline, ranking.results
    if winner:
        return _for_winner(ranking, *winner)
    if baseline is None:
        sentence = "Nothing keeps to the limit at any concurrency. Raise it, or lower the load."
        if ranking.objective.open_loop:
            sentence = f"Nothing holds the lowest {results.settings.level_name}. Lower it"
            sentence += ", or raise the limit." if _has_limit(ranking.objective) else "."
        return Recommendation(sentence=sentence, candidate=None)
    settings = [setting for _, setting in ranking.best_per_candidate()]
    if best := max(settings, key=lambda setting: setting.score, default=None):
        why = f"the best other setting, {label(best.candidate, best.tokens)}, "
        if rate := _load(ranking, best).rate:
            why += f"holds {_per_second(rate)}"
        else:
            gain = ranking.gain(best, baseline)
            why += f"gives {describe_gain(gain)} its {_measure(ranking.objective)}"
        why += f", which is {'a loss' if ranking.beats(baseline, best) else 'a tie'}"
    else:
        statuses = {one.status for one in results.candidates}
        why = "no other setting keeps to the limit"
        if not any(one.competes for one in results.candidates):
            why = f"no candidate is left to compare ({', '.join(sorted(statuses))})"
    load = _load(ranking, baseline)
    sentence = f"Use no drafter{load}: {why}."
    return Recommendation(sentence=sentence, candidate=BASELINE, tokens=0, **load._asdict())


def _for_winner(ranking: Ranking, candidate: Candidate, best: ScoredSetting) -> Recommendation:
    assert candidate.verification is not None
    baseline, load, gain = ranking.baseline, _load(ranking, best), None
    if baseline is None:
        why = f"it {'holds that' if load.rate else 'keeps to the limit'}, and no drafter does not"
    elif rate := _load(ranking, baseline).rate:
        why = f"no drafter holds only {_per_second(rate)}"
    else:
        gain = ranking.gain(best, baseline)
        why = f"it gives {describe_gain(gain)} the {_measure(ranking.objective)} of no drafter"
    return Recommendation(
        sentence=f"Use {label(candidate.name, best.tokens)}{load}: {why}. "
        + _VERIFIED[candidate.verification.verdict],
        candidate=candidate.name,
        tokens=best.tokens,
        speedup=gain,
        **load._asdict(),
    )


class _Load(NamedTuple):
    concurrency: int | None = None
    rate: float | None = None

    def __str__(self) -> str:
        if self.rate:
            return f", at up to {_per_second(self.rate)}"
        return f", with a concurrency of {self.concurrency}" if self.concurrency else ""


def _load(ranking: Ranking, setting: ScoredSetting) -> _Load:
    """The one load at which the setting counts, if only one does."""
    if not ranking.objective.limited:
        return _Load()
    (level,) = ranking.objective.counted(setting.figures)
    run = next(run for run in ranking.results.counted_runs() if run.level == level)
    return _Load(run.concurrency, run.rate)


def _per_second(rate: float) -> str:
    return f"{rate:.4g} requests/s"


def _has_limit(objective: Objective) -> bool:
    return bool(objective.token_limit or objective.first_token_limit)


def _measure(objective: Objective) -> str:
    if objective.latency:
        return "speed per request"
    return "throughput within the limit" if objective.limited else "throughput"
