"""Paired ratios with their 95% intervals, as a Markdown table."""

import math
from collections.abc import Sequence
from statistics import fmean, variance
from typing import NamedTuple

from scipy.special import stdtrit

from benchmarks.paired.run import Pair
from benchmarks.paired.workloads import CHAT, EDITS
from benchmarks.serving.report import table

MIX = "half edits, half chat"


class Ratio(NamedTuple):
    value: float
    # NaN after a single turn.
    low: float
    high: float

    def __str__(self) -> str:
        interval = "" if math.isnan(self.low) else f" ({self.low:.2f} to {self.high:.2f})"
        return f"{self.value:.2f}{interval}"


def ratio(*groups: Sequence[Pair]) -> Ratio:
    """The geometric mean of ours to theirs, in which each group weighs the same.

    The interval is Student's, on the logarithms, with Welch's degrees of freedom.
    """
    logs = [[math.log(pair.ours / pair.theirs) for pair in group] for group in groups]
    mean = fmean(map(fmean, logs))
    if min(map(len, logs)) < 2:
        return Ratio(math.exp(mean), math.nan, math.nan)
    parts = [(variance(some) / len(some), len(some) - 1) for some in logs]
    reach = 0.0
    if total := sum(part for part, _ in parts):
        freedom = total**2 / sum(part**2 / count for part, count in parts)
        reach = stdtrit(freedom, 0.975) * math.sqrt(total) / len(logs)
    return Ratio(math.exp(mean), math.exp(mean - reach), math.exp(mean + reach))


def ratios(pairs: Sequence[Pair]) -> dict[str, dict[str, Ratio]]:
    """By work, and then by rival."""
    groups: dict[str, dict[str, list[Pair]]] = {}
    for pair in pairs:
        groups.setdefault(pair.work, {}).setdefault(pair.rival, []).append(pair)
    found = {work: {r: ratio(some) for r, some in by.items()} for work, by in groups.items()}
    edits, chat = groups.get(EDITS, {}), groups.get(CHAT, {})
    if mixed := {rival: ratio(edits[rival], chat[rival]) for rival in edits if rival in chat}:
        found[MIX] = mixed
    return found


def report(pairs: Sequence[Pair]) -> str:
    """The lowest ratio of each work is in bold: that rival is the best there."""
    found = ratios(pairs)
    lines = []
    for rival in dict.fromkeys(pair.rival for pair in pairs):
        cells = []
        for by_rival in found.values():
            one = by_rival.get(rival)
            best = len(by_rival) > 1 and one == min(by_rival.values())
            cells.append(f"**{one}**" if best else str(one or ""))
        lines.append((rival, *cells))
    return table(("Draftgate ÷", *found), lines)
