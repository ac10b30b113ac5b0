"""Paired ratios with their 95% intervals, as a Markdown table."""

import math
from collections.abc import Sequence
from statistics import fmean

from app.measure.intervals import Ratio, mean_ratio
from benchmarks.paired.run import PairedSpeeds
from benchmarks.paired.workloads import CHAT, EDITS
from benchmarks.serving.report import table

MIX = "half edits, half chat"


def ratio(*groups: Sequence[PairedSpeeds]) -> Ratio:
    return mean_ratio(*([pair.ours / pair.theirs for pair in group] for group in groups))


def ratios(pairs: Sequence[PairedSpeeds]) -> dict[str, dict[str, Ratio]]:
    """By workload, and then by baseline."""
    groups: dict[str, dict[str, list[PairedSpeeds]]] = {}
    for pair in pairs:
        groups.setdefault(pair.work, {}).setdefault(pair.rival, []).append(pair)
    found = {work: {r: ratio(some) for r, some in by.items()} for work, by in groups.items()}
    edits, chat = groups.get(EDITS, {}), groups.get(CHAT, {})
    if mixed := {rival: ratio(edits[rival], chat[rival]) for rival in edits if rival in chat}:
        found[MIX] = mixed
    return found


def report(pairs: Sequence[PairedSpeeds]) -> str:
    """The lowest ratio of each workload is in bold: that baseline is the best there."""
    found = ratios(pairs)
    lines = []
    for rival in dict.fromkeys(pair.rival for pair in pairs):
        cells = []
        for work, by_baseline in found.items():
            one = by_baseline.get(rival)
            best = len(by_baseline) > 1 and one == min(by_baseline.values())
            steps = _tokens_per_step([p for p in pairs if (p.rival, p.work) == (rival, work)])
            cells.append((f"**{one}**" if best else str(one or "")) + steps)
        lines.append((rival, *cells))
    return table(("Draftgate ÷", *found), lines)


def _tokens_per_step(pairs: Sequence[PairedSpeeds]) -> str:
    if not pairs or math.isnan(ours := fmean(pair.our_tokens_per_step for pair in pairs)):
        return ""
    theirs = fmean(pair.their_tokens_per_step for pair in pairs)
    return f"; {ours:.2f} tokens a step against {theirs:.2f}"
