"""Sum up a finished run as its points and its recommendation."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ..client.counters import Counters
from .changes import diff, lost_features
from .groups import group_rows
from .objective import ByLevel, Objective
from .ranking import Ranking, ScoredSetting
from .results import (
    BASELINE,
    BASELINE_SETTING,
    OWN,
    Candidate,
    Gain,
    Point,
    Recommendation,
    Results,
    Setting,
    label,
)

_SAME = Gain(value=1, low=1, high=1)
_VERIFIED = {
    "passes": "Its output passed verification.",
    "inconclusive": "Its verification was inconclusive, so read the report before you deploy it.",
}


def conclude(results: Results) -> None:
    ranking = Ranking.of(results)
    results.points = list(_points(ranking))
    results.drift = ranking.comparison.drift(ranking.objective)
    results.recommendation = chosen = _recommendation(ranking)
    if (winner := results.winner()) is not None:
        candidate, best = ranking.winner() or (None, ranking.baseline)
        assert best is not None
        chosen.changes = list(diff(results.own or results.baseline, winner))
        chosen.lost_features = lost_features(results.own_candidate, candidate, best.tokens)
        if chosen.changes and ranking.own and not ranking.objective.ranks_by_rate:
            chosen.against_own = ranking.gain(best, ranking.own)
        results.groups = list(group_rows(ranking, best.setting))


def describe_gain(gain: Gain) -> str:
    if gain.low is None or gain.high is None:
        return f"{gain.value:.2f}\u00d7 (too few runs for an interval)"
    return f"{gain.value:.2f}\u00d7 ({gain.low:.2f} to {gain.high:.2f})"


def drafted_share(counters: Counters) -> float | None:
    """The share of the decode steps that had a draft. Both are counted for each request."""
    return min(1, counters.drafts / counters.decode_steps) if counters.decode_steps else None


def _points(ranking: Ranking) -> Iterator[Point]:
    settings = [BASELINE_SETTING]
    predicted: dict[Setting, ByLevel] = {}
    for candidate in ranking.results.candidates:
        settings += [Setting(candidate.name, "sweep", k) for k in candidate.tokens]
        settings += [Setting(candidate.name, "confirm", k) for k in candidate.tokens]
        for one in candidate.omitted:
            predicted[Setting(candidate.name, "sweep", one.tokens)] = dict(one.predicted.items())
    for setting in settings:
        if figures := ranking.comparison.figures(setting) or predicted.get(setting):
            yield from _points_of(ranking, setting, figures)


def _points_of(ranking: Ranking, setting: Setting, figures: ByLevel) -> Iterator[Point]:
    results, repeats = ranking.results, ranking.comparison.repeats(setting)
    for level in ranking.objective.levels:
        at_level = replace(ranking, objective=ranking.objective.at(level))
        baseline, score = at_level.baseline, at_level.objective.score(figures)
        assert baseline is not None
        assert score is not None
        gain = at_level.gain(ScoredSetting(setting, figures, score, repeats), baseline)
        counters = results.counters(*results.same_work(setting), level=level)
        load = next(run for run in results.counted_runs() if run.level == level)
        yield Point(
            **setting._asdict(),
            **load.model_dump(include={"concurrency", "pace", "rate"}),
            repeats=repeats,
            figures=figures[level],
            speedup=_SAME if setting == BASELINE_SETTING else gain,
            within_limits=ranking.objective.allows(figures[level]),
            acceptance_rate=counters.acceptance_rate,
            tokens_per_step=counters.tokens_per_step,
            prefix_cache_hit_rate=counters.prefix_cache_hit_rate,
            acceptance_by_position=counters.acceptance_by_position,
            drafted_share=drafted_share(counters),
        )


def _recommendation(ranking: Ranking) -> Recommendation:
    if winner := ranking.winner():
        return _for_winner(ranking, *winner)
    if ranking.baseline:
        return _for_baseline(ranking, ranking.baseline)
    sentence = "No setting is within the limit at any concurrency. Raise it, or lower the load."
    if ranking.objective.open_loop:
        sentence = f"No setting holds the lowest {ranking.results.settings.level_name}. Lower it"
        sentence += ", or raise the limit." if ranking.objective.has_limit else "."
    return Recommendation(sentence=sentence, candidate=None)


def _for_winner(ranking: Ranking, candidate: Candidate, best: ScoredSetting) -> Recommendation:
    assert candidate.verification is not None
    baseline, load, gain = ranking.baseline, _Load.of(ranking, best), None
    if baseline is None:
        why = "the baseline holds no rate" if load.rate else "the baseline exceeds the limit"
    elif rate := _Load.of(ranking, baseline).rate:
        why = f"the baseline holds {'only ' * ranking.beats(best, baseline)}{rate:.4g} requests/s"
    else:
        gain = ranking.gain(best, baseline)
        why = f"it gives {describe_gain(gain)} the baseline's {_quantity(ranking.objective)}"
    sentence = f"Use {label(candidate.name, best.tokens)}{load}: {why}. "
    if candidate.is_own:
        sentence = f"Keep {OWN}{load}: {why}, and nothing that was measured is clearly faster. "
    return Recommendation(
        sentence=sentence + _VERIFIED[candidate.verification.verdict],
        candidate=candidate.name,
        tokens=best.tokens,
        speedup=gain,
        **load._asdict(),
    )


def _for_baseline(ranking: Ranking, baseline: ScoredSetting) -> Recommendation:
    candidates = ranking.results.candidates
    settings = [setting for _, setting in ranking.best_per_candidate()]
    if best := max(settings, key=lambda setting: setting.score, default=None):
        why = f"the best candidate, {label(best.candidate, best.tokens)}, "
        if rate := _Load.of(ranking, best).rate:
            why += f"holds {rate:.4g} requests/s"
        else:
            gain = ranking.gain(best, baseline)
            why += f"gives {describe_gain(gain)} the baseline's {_quantity(ranking.objective)}"
        why += f", which is {'a loss' if ranking.trails(best, baseline) else 'a tie'}"
    elif any(one.competes for one in candidates):
        why = "every candidate exceeds the limit"
    else:
        statuses = ", ".join(sorted({one.status for one in candidates}))
        why = f"no candidate is left to compare ({statuses})"
    load = _Load.of(ranking, baseline)
    sentence = f"Serve without speculation{load}: {why}."
    return Recommendation(sentence=sentence, candidate=BASELINE, tokens=0, **load._asdict())


class _Load(NamedTuple):
    """The one level at which a setting is scored. It is empty if all levels count."""

    concurrency: int | None = None
    rate: float | None = None

    @classmethod
    def of(cls, ranking: Ranking, setting: ScoredSetting) -> "_Load":
        if not ranking.objective.counts_one_level:
            return cls()
        (level,) = ranking.objective.counted(setting.figures)
        run = next(run for run in ranking.results.counted_runs() if run.level == level)
        return cls(run.concurrency, run.rate)

    def __str__(self) -> str:
        if self.rate:
            return f", at up to {self.rate:.4g} requests/s"
        return f", with a concurrency of {self.concurrency}" if self.concurrency else ""


def _quantity(objective: Objective) -> str:
    if objective.latency:
        return "decode speed per request"
    return "throughput within the limit" if objective.counts_one_level else "throughput"
