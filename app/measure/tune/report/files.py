"""The contents of `deployment.yaml` and `results.csv`."""

import csv
import io
import textwrap

from ....config.export import as_yaml, document_of
from ....utils.text import printable
from ..changes import describe_loss
from ..results import Point, Results
from .text import withheld_notes


def deployment_file(results: Results) -> str | None:
    chosen, winner = results.recommendation, results.winner()
    if chosen is None or chosen.tokens is None or winner is None:
        return None
    notes = [f"Written by `draftgate tune`. {chosen.sentence}", *withheld_notes(results)]
    notes += [f"Warning: {describe_loss(chosen.lost_features)}"] * bool(chosen.lost_features)
    comments = [line for note in notes for line in textwrap.wrap(printable(note), 96)]
    deployment = results.own_file.confine(winner)
    return as_yaml(document_of(deployment), comments)


def table_file(results: Results) -> str:
    rows = [_row(point, results) for point in results.points]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def _row(point: Point, results: Results) -> dict[str, object]:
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


def _cell(value: object) -> object:
    if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")):
        return f"'{value}"  # Without the quote, a spreadsheet would run it as a formula.
    return round(value, 4) if isinstance(value, float) else value
