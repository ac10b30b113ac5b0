"""What a finished run writes and prints, but for the report."""

import csv
import io
import textwrap
from collections.abc import Iterator
from typing import Any

from ....config.export import as_yaml, document_of
from ....utils.text import printable
from ...bench.results import aligned
from ...client.context_filter import describe_too_long
from ..candidates import with_tokens
from ..lookup import lookup_notes
from ..results import Point, Results, label


def deployment_file(results: Results) -> str | None:
    chosen = results.recommendation
    if chosen is None or chosen.tokens is None:
        return None
    deployments = {one.name: one.deployment for one in results.candidates}
    winner = deployments.get(chosen.candidate or "", results.baseline)
    notes = [f"Written by `draftgate tune`. {chosen.sentence}", *_withheld(results)]
    comments = [line for note in notes for line in textwrap.wrap(printable(note), 96)]
    return as_yaml(document_of(with_tokens(winner, chosen.tokens)), comments)


def table_file(results: Results) -> str:
    rows = [_row(point, results) for point in results.points]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def summary(results: Results) -> Iterator[str]:
    """The speed-up of each setting at each concurrency, the notes, and the recommendation."""
    assert results.recommendation is not None
    rows: dict[str, list[str]] = {}
    for point in results.points:
        name = label(point.candidate, point.tokens) + ", fresh start" * (point.stage == "confirm")
        cell = f"{point.figures.tokens_per_second:.1f}, {point.speedup.value:.2f}x"
        if not point.repeats:
            cell = f"pruned, {point.speedup.value:.2f}x"
        rows.setdefault(name, []).append(cell if point.within_limits else f"over limit, {cell}")
    header = ["tokens/s and speed-up at concurrency", *map(str, results.settings.requests)]
    yield from aligned([header, *([name, *cells] for name, cells in rows.items())])
    yield ""
    yield from notes(results)
    yield ""
    yield results.recommendation.sentence


def notes(results: Results) -> Iterator[str]:
    for one in results.candidates:
        if one.reason:
            yield f"{one.name}: {one.status}. {one.reason}"
        elif late := [str(k.tokens) for k in one.omitted if k.reason == "out of time"]:
            yield f"{one.name}: the budget had no room for K = {', '.join(late)}."
    yield from lookup_notes(results)
    if results.prompts and results.prompts.too_long:
        yield describe_too_long(results.prompts.too_long)
    if results.drift is not None:
        yield f"The baseline drifted by {results.drift - 1:+.1%}. The 95% intervals allow for that."
    yield from _withheld(results)


def _withheld(results: Results) -> Iterator[str]:
    if results.withheld:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in results.withheld)
        yield f"Secrets are in no file, so give these again when you serve: {flags}."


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
        **point.figures.model_dump(exclude={"waiting_share"}),
        "within_limits": point.within_limits,
        "acceptance_rate": point.acceptance_rate,
        "tokens_per_step": point.tokens_per_step,
        "prefix_cache_hit_rate": point.prefix_cache_hit_rate,
    }


def _cell(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")):
        return f"'{value}"  # A spreadsheet would run it.
    return round(value, 4) if isinstance(value, float) else value
