"""The report's rows for each key and each kind of request, so that a mean hides no team's loss."""

import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

from .ranking import Ranking
from .results import BASELINE_SETTING, GroupRow, Setting


def group_rows(ranking: Ranking, chosen: Setting) -> Iterator[GroupRow]:
    """Keys come before kinds, and the largest of each first."""
    prompts, own = ranking.results.prompts, ranking.own
    assert prompts is not None
    for name in sorted(prompts.groups, key=lambda n: (n.startswith("kind"), -prompts.groups[n], n)):
        by, _, label = name.partition(" ")
        yield GroupRow(
            by=by,
            name=label,
            share=prompts.groups[name] / (prompts.total or 1),
            requests=prompts.sampled_groups.get(name, 0),
            speedup=_speedup(ranking, name, chosen, BASELINE_SETTING),
            against_own=_speedup(ranking, name, chosen, own.setting) if own else None,
        )


def _speedup(ranking: Ranking, name: str, one: Setting, other: Setting) -> float | None:
    assert ranking.results.prompts is not None
    if name not in ranking.results.prompts.sampled_groups:
        return None
    ours, theirs = (_log_tpot(ranking, name, setting) for setting in (one, other))
    gaps = [theirs[level] - ours[level] for level in ours.keys() & theirs.keys()]
    return math.exp(fmean(gaps)) if gaps else None


def _log_tpot(ranking: Ranking, name: str, setting: Setting) -> dict[float, float]:
    results, figures = ranking.results, ranking.comparison.figures(setting)
    settings, logs = results.same_work(setting), defaultdict(list)
    for run in results.counted_runs():
        if figures and run.setting in settings and name in run.relative_tpot:
            logs[run.level].append(math.log(run.relative_tpot[name] * figures[run.level].token_ms))
    return {level: fmean(some) for level, some in logs.items()}
