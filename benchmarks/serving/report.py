"""The benchmark's rows as Markdown tables. Servers are compared only within one round."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median

from benchmarks.serving.measure import BATCH, STREAMS, WARM_UP, WORKLOADS, Row
from testkit.servers import (
    GATEWAY,
    GATEWAY_DRAFTING,
    PEER,
    PEER_DRAFTING,
    PEER_THREADS_ONLY,
    ServerKind,
)

SPEED = "tokens_per_second"


@dataclass(frozen=True)
class Comparison:
    """The gateway with its drafter, against `other`."""

    title: str
    other: ServerKind
    loads: Sequence[str]
    field: str = SPEED
    at_least: float | None = None
    at_most: float | None = None

    def by_round(self, rows: Sequence[Row]) -> list[float]:
        """A ratio for speed, and a difference for the rest."""
        compare = operator.truediv if self.field == SPEED else operator.sub
        gateway = by_round(rows, GATEWAY_DRAFTING, self.loads, self.field)
        other = by_round(rows, self.other, self.loads, self.field)
        return list(map(compare, gateway, other))

    def missed(self, rows: Sequence[Row]) -> bool:
        if not (values := self.by_round(rows)):
            return False
        too_low = self.at_least is not None and median(values) < self.at_least
        return too_low or (self.at_most is not None and median(values) > self.at_most)

    def target(self, rows: Sequence[Row]) -> str:
        verdict = "missed" if self.missed(rows) else "met"
        if self.at_least is not None:
            return f"at least {self.at_least}: {verdict}"
        return "" if self.at_most is None else f"at most +{self.at_most}: {verdict}"


COMPARISONS = (
    Comparison("One request, speed ratio", PEER, WORKLOADS, at_least=1.6),
    Comparison("One request, speed ratio", PEER_DRAFTING, WORKLOADS, at_least=0.98),
    Comparison("One request, speed ratio", GATEWAY, WORKLOADS),
    *(Comparison("16 at once, speed ratio", s, [BATCH]) for s in (PEER, PEER_DRAFTING, GATEWAY)),
    Comparison("Resident memory, MB", PEER_THREADS_ONLY, [WARM_UP], "resident_mb", at_most=100),
    Comparison("Resident memory, MB", PEER_DRAFTING, [WARM_UP], "resident_mb"),
    Comparison("Tiny model, speed ratio", PEER_DRAFTING, [STREAMS], at_least=0.97),
    Comparison(
        "Tiny model, first token, ms", PEER_DRAFTING, [STREAMS], "first_token_ms", at_most=5
    ),
    Comparison("Tiny model, memory, MB", PEER_DRAFTING, [STREAMS], "resident_mb", at_most=100),
)


def by_round(
    rows: Sequence[Row], side: ServerKind, loads: Sequence[str], field: str
) -> list[float]:
    """For each round, the geometric mean over the loads of the median over that load's runs."""
    values: dict[int, dict[str, list[float]]] = {}
    for row in rows:
        if row.side == str(side) and row.load in loads and getattr(row, field):
            values.setdefault(row.round, {}).setdefault(row.load, []).append(getattr(row, field))
    whole = (runs for runs in values.values() if len(runs) == len(loads))
    return [geometric_mean(map(median, runs.values())) for runs in whole]


def report(rows: Sequence[Row]) -> str:
    verdicts = [
        (
            c.title,
            str(c.other),
            _spread(values, ".2f" if c.field == SPEED else "+.0f"),
            c.target(rows),
        )
        for c in COMPARISONS
        if (values := c.by_round(rows))
    ]
    speeds = {load: ([load], SPEED, ".2f") for load in (*WORKLOADS, BATCH)}
    details = {
        "first token, ms": (WORKLOADS, "first_token_ms", ".0f"),
        "per token, ms": (WORKLOADS, "token_ms", ".0f"),
        "acceptance": (WORKLOADS, "acceptance_rate", ".0%"),
        "tokens per step": (WORKLOADS, "tokens_per_step", ".2f"),
        "memory, MB": (WORKLOADS, "resident_mb", ".0f"),
    }
    tiny = {
        "tokens/s": ([STREAMS], SPEED, ".0f"),
        "first token, ms": ([STREAMS], "first_token_ms", ".0f"),
        "front end's processor time per request, ms": ([STREAMS], "front_end_ms", ".1f"),
    }
    tables = [
        table(("Draftgate with the drafter", "against", "median (range)", "target"), verdicts),
        _by_server(rows, "Output tokens/s", speeds, _spread),
        _by_server(rows, "One request", details, lambda values, style: f"{median(values):{style}}"),
        _by_server(rows, "Tiny model, 64 streams", tiny, _spread),
    ]
    return "\n\n".join(filter(None, tables))


def _by_server(
    rows: Sequence[Row],
    title: str,
    columns: Mapping[str, tuple[Sequence[str], str, str]],
    show: Callable[[Sequence[float], str], str],
) -> str:
    lines = []
    for side in (PEER, PEER_DRAFTING, GATEWAY, GATEWAY_DRAFTING):
        cells = [
            show(values, style) if (values := by_round(rows, side, loads, field)) else ""
            for loads, field, style in columns.values()
        ]
        if any(cells):
            lines.append((str(side), *cells))
    return table((title, *columns), lines)


def _spread(values: Sequence[float], style: str) -> str:
    return f"{median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def table(head: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    if not (body := list(lines)):
        return ""
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [head, ["---"] * len(head), *body])
