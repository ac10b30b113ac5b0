"""What following the recommendation would change: against the user's deployment, and for whom."""

from collections.abc import Iterator

from ..changes import describe_loss
from ..conclude import describe_gain
from ..results import OWN, GroupRow, Results

# A key or a kind gets a warning if its speed would fall below this share of today's.
_SLOWER = 0.95
_GROUPS_SHOWN = 20


def against_own(results: Results) -> Iterator[str]:
    """The sentences before the diff."""
    chosen = results.recommendation
    if chosen is None or not chosen.changes:
        return
    if chosen.against_own:
        yield f"That is {describe_gain(chosen.against_own)} what {OWN} gives."
    elif (own := results.own_candidate) and not own.competes:
        yield f"It could not be compared with {OWN}, whose status is {own.status}."
    slower = [row for row in results.groups if (_against_what_runs(row, results) or 1) < _SLOWER]
    if slower:
        yield f"Warning: it is slower for {', '.join(f'the {r.by} {r.name}' for r in slower)}."
    if chosen.lost_features:
        yield f"Warning: {describe_loss(chosen.lost_features)}"
    yield f"Its changes to {OWN}:"


def _against_what_runs(row: GroupRow, results: Results) -> float | None:
    return row.against_own if results.own_candidate else row.speedup


def group_table(results: Results) -> list[list[str]]:
    """With its header. It is empty if the workload has one kind of request, and at most one key."""
    if len({row.by for row in results.groups}) == len(results.groups):
        return []
    has_own = any(row.against_own not in (None, 1) for row in results.groups)
    rows = [
        [
            "decode speed-up of the recommendation",
            "of the workload",
            "requests",
            "over the baseline",
        ]
    ]
    rows[0] += [f"over {OWN}"] * has_own
    for row in results.groups:
        speedups = [row.speedup, *[row.against_own] * has_own]
        cells = [f"{row.by} {row.name}", f"{row.share:.1%}", str(row.requests)]
        rows.append([*cells, *(f"{one:.2f}x" if one else "-" for one in speedups)])
    # A recording can have thousands of keys, of which most cannot be in the sample.
    return [row for number, row in enumerate(rows) if number <= _GROUPS_SHOWN or row[2] != "0"]
