"""Paired ratios with their 95% intervals, as a Markdown table."""

from collections.abc import Sequence

from app.lab.intervals import Ratio, mean_ratio
from benchmarks.paired.run import Pair
from benchmarks.paired.workloads import CHAT, EDITS
from benchmarks.serving.report import table

MIX = "half edits, half chat"


def ratio(*groups: Sequence[Pair]) -> Ratio:
    return mean_ratio(*([pair.ours / pair.theirs for pair in group] for group in groups))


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
