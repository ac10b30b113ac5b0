"""The table that a finished run prints, and the notes that the report shows too."""

from collections.abc import Iterator
from statistics import geometric_mean

from ....config.layers import flag_of
from ...bench.render import describe_sample
from ...bench.results import aligned
from ...client.context_filter import describe_too_long
from ..conclude import describe_gain, drafted_share
from ..objective import ByLevel, Objective
from ..ranking import TIE_MARGIN, Ranking, ScoredSetting
from ..results import BASELINE_SETTING, Candidate, Point, Results, Setting, label
from .consequences import against_own, group_table

# A loss is blamed on the share of steps with a draft, or on the acceptance rate, if it is lower.
_FEW_STEPS, _LOW_ACCEPTANCE = 0.3, 0.4
# A note mentions a fall in the prefix cache's hit rate if it is larger than this.
_FEWER_HITS = 0.05


def summary(results: Results) -> Iterator[str]:
    """The speed-up of each setting at each level, the notes, and the recommendation."""
    assert results.recommendation is not None
    settings = results.settings
    rows: dict[str, list[str]] = {}
    for point in results.points:
        name = label(point.candidate, point.tokens) + ", fresh start" * (point.stage == "confirm")
        figures = point.figures
        speed = figures.token_ms if settings.open_requests else figures.tokens_per_second
        cell = f"{speed:.1f}, {point.speedup.value:.2f}x"
        if not point.repeats:
            cell = f"pruned, {point.speedup.value:.2f}x"
        rows.setdefault(name, []).append(", ".join(filter(None, [not_held(point), cell])))
    unit = "TPOT (ms)" if settings.open_requests else "tokens/s"
    header = [f"{unit} and speed-up at {settings.level_name}"]
    header += [f"{level:g}" for level in settings.levels]
    yield from aligned([header, *([name, *cells] for name, cells in rows.items())])
    yield ""
    if group_rows := group_table(results):
        yield from (*aligned(group_rows), "")
    yield from notes(results)
    yield ""
    yield results.recommendation.sentence
    yield from against_own(results)
    yield from (f"  {line}" for line in results.recommendation.changes)


def not_held(point: Point) -> str | None:
    if point.within_limits:
        return None
    return "over limit" if point.figures.keeps_up else "falls behind"


def notes(results: Results) -> Iterator[str]:
    ranking, prompts = Ranking.of(results), results.prompts
    if prompts and prompts.sample:
        sample = {"sample": {"description": prompts.sample}}
        yield from describe_sample(prompts.model_dump() | sample)
    for one in results.candidates:
        if one.reason:
            yield f"{one.name}: {one.status}. {one.reason}"
        elif late := [str(k.tokens) for k in one.omitted if k.reason == "out of time"]:
            yield f"{one.name}: the budget had no room for K = {', '.join(late)}."
    if unsampled := sum(not row.requests for row in results.groups):
        yield f"Keys and kinds with no request in the sample: {unsampled}. Raise --requests."
    yield from _unexplained_notes(ranking)
    yield from _preemption_notes(results)
    yield from _loss_notes(ranking)
    yield from _lookup_notes(ranking)
    if ranking.objective.ranks_by_rate:
        yield from _rate_notes(results, ranking.objective)
    if prompts and prompts.too_long:
        yield describe_too_long(prompts.too_long)
    if results.drift is not None:
        yield (
            f"The baseline's speed changed by {results.drift - 1:+.1%} during the run. "
            "The 95% intervals allow for that."
        )
    yield from _method_notes(results)
    yield from withheld_notes(results)


def withheld_notes(results: Results) -> Iterator[str]:
    if results.withheld:
        flags = ", ".join(map(flag_of, results.withheld))
        yield f"Secrets are left out of every file, so give these again when you serve: {flags}."
    if left_out := results.own_file.left_out(results.baseline):
        yield (
            "deployment.yaml leaves out the settings that allow more than your own file does. Give "
            f"these again when you serve, if you want them: {', '.join(map(flag_of, left_out))}."
        )
    if (winner := results.winner()) and results.own_file.drops_learning(winner):
        yield (
            "deployment.yaml leaves out `learn`, because your learning folder belongs to the "
            "drafter of your own file, and this file changes the drafter."
        )


def _unexplained_notes(ranking: Ranking) -> Iterator[str]:
    for _, best in ranking.best_per_candidate():
        if best.is_unexplained:
            length = ranking.results.counters(best.setting).tokens_per_step
            yield (
                f"{label(best.candidate, best.tokens)} measured faster than its {length:.2f} "
                f"tokens a step allow, over {best.repeats} runs. The machine's speed must have "
                "changed, so its gain counts as no more than that."
            )


def _preemption_notes(results: Results) -> Iterator[str]:
    by_level: dict[float, dict[str, None]] = {}
    for run in (run for run in results.counted_runs() if run.counters.preemptions):
        by_level.setdefault(run.level, {})[label(run.candidate)] = None
    for level, names in sorted(by_level.items()):
        yield (
            f"At {results.settings.level_name} {level:g}, the KV cache was full, and requests were "
            f"preempted with: {'; '.join(names)}."
        )


def _loss_notes(ranking: Ranking) -> Iterator[str]:
    """Say why each candidate that does not beat the baseline fails to."""
    if (baseline := ranking.baseline) is None:
        return
    for candidate, best in ranking.best_per_candidate():
        # One that is well ahead after a single run was dropped for a faster one, and did not tie.
        is_ahead = best.score > baseline.score + TIE_MARGIN and not ranking.has_interval(
            best.setting
        )
        if best.tokens and not (is_ahead or ranking.beats(best, baseline)):
            # A losing `auto` stops drafting, which hides the cause, so a fixed K is explained.
            fixed = next((one for one in ranking.swept(candidate) if one.tokens != "auto"), best)
            sentences = _explain_loss(ranking, fixed, baseline)
            yield " ".join([*sentences, *_other_costs(ranking, candidate, fixed, baseline)])


def _explain_loss(ranking: Ranking, one: ScoredSetting, baseline: ScoredSetting) -> Iterator[str]:
    counters = ranking.results.counters(one.setting)
    drafted, length = drafted_share(counters) or 0, counters.tokens_per_step or 1
    accepted = counters.acceptance_rate or 0
    tpot = _ratio(one.figures, baseline.figures, "token_ms")
    ttft = _ratio(one.figures, baseline.figures, "first_token_ms")
    decodes_faster, loses = 1 / tpot > 1 + TIE_MARGIN, ranking.trails(one, baseline)

    if one.score > baseline.score + TIE_MARGIN:
        cause = "its gain is within the noise, which more --repeats would narrow"
    elif decodes_faster and ranking.objective.open_loop:
        cause = "its TPOT is lower, but of the rates that were tried it holds no higher one"
    elif decodes_faster:
        cause = f"its TPOT is lower, but its TTFT is {ttft:.2f}\u00d7 the baseline's"
    elif drafted < _FEW_STEPS:
        cause = "it drafts in few steps" if drafted else "it never drafts"
    elif accepted < _LOW_ACCEPTANCE:
        cause = "few of its draft tokens are accepted"
    else:
        cause = "its steps cost too much" if loses else "its steps cost as much as they yield"
    verdict = "loses" if loses else "ties"
    if not ranking.objective.open_loop:
        verdict += f", at {describe_gain(ranking.gain(one, baseline))}"
    yield f"{label(one.candidate, one.tokens)} {verdict}: {cause}."
    if drafted:
        yield f"{drafted:.1%} of steps had a draft, and the acceptance rate was {accepted:.0%}."
    yield (
        f"The acceptance length was {length:.2f}, "
        f"and a step took {length * tpot:.2f}\u00d7 as long as the baseline's."
    )


def _other_costs(
    ranking: Ranking, candidate: Candidate, one: ScoredSetting, baseline: ScoredSetting
) -> Iterator[str]:
    k0 = ranking.comparison.figures(Setting(candidate.adds_lookup_to or candidate.name, "sweep", 0))
    if k0 and (cost := _ratio(k0, baseline.figures, "token_ms")) > 1 + TIE_MARGIN:
        yield f"Even at K=0 a step took {cost:.2f}\u00d7 as long, though on another engine start."
    hits = ranking.results.counters(one.setting).prefix_cache_hit_rate
    usual = ranking.results.counters(BASELINE_SETTING).prefix_cache_hit_rate
    if hits is not None and usual is not None and hits < usual - _FEWER_HITS:
        yield f"The prefix cache's hit rate fell from {usual:.0%} to {hits:.0%}."


def _ratio(one: ByLevel, other: ByLevel, figure: str) -> float:
    return geometric_mean(getattr(one[at], figure) / getattr(other[at], figure) for at in one)


def _lookup_notes(ranking: Ranking) -> Iterator[str]:
    by_name = {one.name: one for one in ranking.results.candidates}
    for one in ranking.results.candidates:
        if one.lookup_unsafe:
            yield f"{one.name}: the lookup was not tried. {one.lookup_unsafe}"
        if one.adds_lookup_to is None or not one.competes:
            continue
        with_lookup, plain = ranking.swept(one), ranking.swept(by_name[one.adds_lookup_to])
        if with_lookup and plain:
            counters = ranking.results.counters(with_lookup[0].setting)
            share = counters.lookup_accepted / max(1, counters.decode_tokens)
            yield (
                f"{one.adds_lookup_to}: with the lookup it gives "
                f"{describe_gain(ranking.gain(with_lookup[0], plain[0]))} what it gives without. "
                f"The lookup drafted {share:.0%} of the output."
            )


def _rate_notes(results: Results, objective: Objective) -> Iterator[str]:
    settings: dict[str, dict[float, Point]] = {}
    for point in (point for point in results.points if point.stage != "confirm"):
        settings.setdefault(label(point.candidate, point.tokens), {})[point.level] = point
    holders: dict[float, list[str]] = {}
    for name, points in settings.items():
        held = objective.counted({level: point.figures for level, point in points.items()})
        holders.setdefault((points[held[0]].rate or 0) if held else 0, []).append(name)
    for rate, names in sorted(holders.items(), reverse=True):
        heading = f"These hold up to {rate:.4g} requests/s" if rate else "These hold no rate"
        yield f"{heading}: {'; '.join(names)}."
    if behind := [run for run in results.counted_runs() if run.behind]:
        run = min(behind, key=lambda run: run.level)
        yield f"The lowest rate that a run did not hold is {run.rate:.4g} requests/s: {run.behind}."
    top = max(objective.levels)
    if any(point.within_limits for point in results.points if point.level == top):
        yield f"The highest {results.settings.level_name} was held, so try higher ones."


def _method_notes(results: Results) -> Iterator[str]:
    sweeps = [one for one in results.starts if one.stage == "sweep" and one.rounds]
    if paired := ", ".join(dict.fromkeys(one.candidate for one in sweeps if one.k0_is_baseline)):
        yield f"For these, K=0 on the same engine served as the baseline: {paired}."
    if other := ", ".join(dict.fromkeys(one.candidate for one in sweeps if not one.k0_is_baseline)):
        yield (
            "For these, the baseline ran on a different engine start, so the comparison is fair "
            f"only if the machine kept its speed: {other}."
        )
