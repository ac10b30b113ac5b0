"""The contest's results as Markdown tables. A ratio is always from one meeting."""

from collections.abc import Collection, Iterable, Sequence
from statistics import geometric_mean

from app.errors import UsageError
from benchmarks.adaptive.contest import DAY, FIXED, LEVELS, PHASES, RIVALS, TABLE, Estimate, Result
from benchmarks.report import table

# For each load: its phases, and the least that `auto` must reach against the best rival there.
LOADS = {
    **{f"{n} at once": ([phase for phase in PHASES if phase[0] == n], 0.97) for n in LEVELS},
    "the day": (list(DAY), 1.05),
}
ESTIMATE_TOLERANCE = 0.1


def ratio(
    results: Iterable[Result], rival: str, phases: Collection[tuple[int, str]]
) -> float | None:
    """Of `auto` to the rival, if they met in all of these phases."""
    met = [r for r in results if r.rival == rival and (r.at_once, r.text) in phases]
    if {(r.at_once, r.text) for r in met} != set(phases):
        return None
    return geometric_mean(r.ours / r.theirs for r in met)


def hindsight(results: Sequence[Result]) -> list[tuple[int, int, int]]:
    """vLLM's table, with the K that did best at each level. It holds up to half-way to the next."""
    rows, first = [], 1
    for level, above in zip(LEVELS, [*LEVELS[1:], 4 * LEVELS[-1]], strict=True):
        phases = LOADS[f"{level} at once"][0]
        ratios = {FIXED.get(r, 0): value for r in RIVALS if (value := ratio(results, r, phases))}
        if not ratios:
            raise UsageError(f"The table needs a rival's result at {level} at once. Run one first.")
        last = round((level * above) ** 0.5)
        rows.append((first, last, min(ratios, key=ratios.__getitem__)))
        first = last + 1
    return rows


def report(results: Sequence[Result], estimates: Sequence[Estimate]) -> tuple[str, bool]:
    """The tables, and whether no target is missed."""
    lines, verdicts = [], []
    for name, (phases, target) in LOADS.items():
        ratios = {rival: ratio(results, rival, phases) for rival in (*RIVALS, TABLE)}
        if known := [value for rival in RIVALS if (value := ratios[rival])]:
            verdicts.append(min(known) >= target)
            cells = [f"{value:.2f}" if value else "" for value in ratios.values()]
            lines.append((name, *cells, f"{target}: {'met' if verdicts[-1] else 'missed'}"))
    pairs = {(r.rival, r.at_once, r.text): f"{r.ours:.1f} / {r.theirs:.1f}" for r in results}
    speeds = [
        (rival, *(pairs.get((rival, *phase), "") for phase in PHASES))
        for rival in dict.fromkeys(result.rival for result in results)
    ]
    errors = []
    for one in estimates:
        error = one.estimated / one.measured - 1
        verdicts.append(abs(error) <= ESTIMATE_TOLERANCE)
        cells = [f"{one.estimated:.2f}", f"{one.measured:.2f}", f"{error:+.0%}"]
        errors.append((str(one.at_once), *cells, "met" if verdicts[-1] else "missed"))
    tables = [
        table(("auto ÷ vllm serve with", *RIVALS, TABLE, "target, against the five"), lines),
        table(("Tokens/s, auto / rival", *(f"{n} {text}" for n, text in PHASES)), speeds),
        table(("At once", "estimate", "measured against K=0", "error", "within 10%"), errors),
    ]
    return "\n\n".join(filter(None, tables)), all(verdicts)
