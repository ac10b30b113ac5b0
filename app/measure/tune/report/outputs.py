"""What a finished run writes and prints, but for the report."""

import csv
import io
import textwrap
from collections.abc import Iterator
from typing import Any

from ....config.export import as_yaml, document_of
from ....config.sources.layer import flag_of
from ....utils.text import printable
from ...bench.render import describe_sample
from ...bench.results import aligned
from ...client.context_filter import describe_too_long
from ..candidates import with_tokens
from ..lookup import lookup_notes
from ..losses import loss_notes
from ..objective import Objective
from ..results import Point, Results, label


def deployment_file(results: Results) -> str | None:
    chosen = results.recommendation
    if chosen is None or chosen.tokens is None:
        return None
    deployments = {one.name: one.deployment for one in results.candidates}
    winner = deployments.get(chosen.candidate or "", results.baseline)
    notes = [f"Written by `draftgate tune`. {chosen.sentence}", *_withheld(results)]
    comments = [line for note in notes for line in textwrap.wrap(printable(note), 96)]
    deployment = results.own_file.confine(with_tokens(winner, chosen.tokens))
    return as_yaml(document_of(deployment), comments)


def table_file(results: Results) -> str:
    rows = [_row(point, results) for point in results.points]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def summary(results: Results) -> Iterator[str]:
    """The speed-up of each setting at each load, the notes, and the recommendation."""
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
    unit = "ms a token" if settings.open_requests else "tokens/s"
    header = [f"{unit} and speed-up at {settings.level_name}"]
    header += [f"{level:g}" for level in settings.levels]
    yield from aligned([header, *([name, *cells] for name, cells in rows.items())])
    yield ""
    yield from notes(results)
    yield ""
    yield results.recommendation.sentence


def not_held(point: Point) -> str | None:
    if point.within_limits:
        return None
    return "over limit" if point.figures.keeps_up else "falls behind"


def notes(results: Results) -> Iterator[str]:
    if (prompts := results.prompts) and prompts.sample:
        yield from describe_sample(
            prompts.model_dump() | {"sample": {"description": prompts.sample}}
        )
    for one in results.candidates:
        if one.reason:
            yield f"{one.name}: {one.status}. {one.reason}"
        elif late := [str(k.tokens) for k in one.omitted if k.reason == "out of time"]:
            yield f"{one.name}: the budget had no room for K = {', '.join(late)}."
    yield from loss_notes(results)
    yield from lookup_notes(results)
    yield from _rate_notes(results)
    if results.prompts and results.prompts.too_long:
        yield describe_too_long(results.prompts.too_long)
    if results.drift is not None:
        yield f"The baseline drifted by {results.drift - 1:+.1%}. The 95% intervals allow for that."
    if results.paired:
        yield from _pairing_notes(results)
    yield from _withheld(results)


def _pairing_notes(results: Results) -> Iterator[str]:
    sweeps = [one for one in results.starts if one.stage == "sweep" and one.rounds]
    if paired := ", ".join(dict.fromkeys(one.candidate for one in sweeps if one.k0_is_baseline)):
        yield f"Measured in turn with K=0, at which the drafter does not run: {paired}."
    if other := ", ".join(dict.fromkeys(one.candidate for one in sweeps if not one.k0_is_baseline)):
        yield f"Set against no drafter on another start, which takes a steady machine: {other}."


def _rate_notes(results: Results) -> Iterator[str]:
    objective = Objective.of(results.settings)
    if not (objective.open_loop and objective.limited):
        return
    settings: dict[str, dict[float, Point]] = {}
    for point in (point for point in results.points if point.stage != "confirm"):
        settings.setdefault(label(point.candidate, point.tokens), {})[point.level] = point
    holders: dict[float, list[str]] = {}
    for name, points in settings.items():
        held = objective.counted({level: point.figures for level, point in points.items()})
        holders.setdefault((points[held[0]].rate or 0) if held else 0, []).append(name)
    for rate, names in sorted(holders.items(), reverse=True):
        held_by = f"Up to {rate:.4g} requests/s are held by" if rate else "No rate is held by"
        yield f"{held_by}: {'; '.join(names)}."
    if behind := [run for run in results.counted_runs() if run.behind]:
        run = min(behind, key=lambda run: run.level)
        yield f"The lowest rate that a run did not hold is {run.rate:.4g} requests/s: {run.behind}."
    top = max(objective.levels)
    if any(point.within_limits for point in results.points if point.level == top):
        yield f"The highest {results.settings.level_name} was held, so try higher ones."


def _withheld(results: Results) -> Iterator[str]:
    if results.withheld:
        flags = ", ".join(map(flag_of, results.withheld))
        yield f"Secrets are in no file, so give these again when you serve: {flags}."
    if left_out := results.own_file.left_out(results.baseline):
        yield (
            "A written file opens no more than your own did, so give these again when you serve, "
            f"if you want them: {', '.join(map(flag_of, left_out))}."
        )


def _row(point: Point, results: Results) -> dict[str, Any]:
    statuses = {one.name: one.status for one in results.candidates}
    return {
        "candidate": point.candidate,
        "status": statuses.get(point.candidate),
        "stage": point.stage if point.repeats else "predicted",
        "num_speculative_tokens": point.tokens,
        "concurrency": point.concurrency,
        "repeats": point.repeats,
        "speedup": point.speedup.value,
        "speedup_low": point.speedup.low,
        "speedup_high": point.speedup.high,
        **point.figures.model_dump(exclude={"waiting_share", "behind_share"}),
        "within_limits": point.within_limits,
        "acceptance_rate": point.acceptance_rate,
        "tokens_per_step": point.tokens_per_step,
        "prefix_cache_hit_rate": point.prefix_cache_hit_rate,
        "drafted_share": point.drafted_share,
        "rate": point.rate,
    }


def _cell(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")):
        return f"'{value}"  # A spreadsheet would run it.
    return round(value, 4) if isinstance(value, float) else value
