"""`status --by`: whether drafting pays for each key's name, or each kind of request."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..bench.results import aligned
from .judgement import GAIN, IDLE_SHARE, SOURCES, Judgement, ratio, shares_by_source
from .snapshot import Snapshot

_MIN_TOKENS = 50
_LOW_ACCEPTANCE = 0.3


@dataclass(frozen=True)
class Row:
    name: str
    decode_steps: int
    tokens_per_step: float | None
    acceptance_rate: float | None
    # The source with the most accepted tokens, and each source's share of them.
    source: str | None
    sources: dict[str, float]
    # None with too few tokens to tell.
    pays: bool | None
    # Why it does not pay, as a sentence.
    reason: str | None


def rows_by(by: str, judged: Judgement, earlier: Snapshot | None) -> list[Row]:
    """The busiest comes first. They cover the time since `earlier`, or else since the start."""
    span = Judgement(judged.now, judged.counts if earlier else judged.now.counters)
    grown = {
        name: counts - earlier.groups[grouping, name] if earlier else counts
        for (grouping, name), counts in judged.now.groups.items()
        if grouping == by
    }
    rows = (
        _row(by, name, counts, span) for name, counts in grown.items() if counts["decode_steps"]
    )
    return sorted(rows, key=lambda row: (-row.decode_steps, row.name))


def _row(by: str, name: str, counts: Counter[str], span: Judgement) -> Row:
    steps = counts["decode_steps"]
    accepted = Counter({s: counts[f"{s}_accepted_tokens"] for s in ("lookup", "prediction")})
    accepted["model"] = counts["accepted_tokens"] - accepted.total()
    sources, tokens = shares_by_source(+accepted), counts["decode_tokens"] / steps
    rate = ratio(counts["accepted_tokens"], counts["verified_tokens"])
    # A request shares its steps with the whole batch, so it bears the cost of the mean step.
    pays = (
        tokens > GAIN * max(1, span.step_cost) if counts["decode_tokens"] >= _MIN_TOKENS else None
    )
    reason = None if pays else _reason(name if by == "kind" else None, counts, rate, span)
    source = next(iter(sources), None)
    return Row(name, int(steps), round(tokens, 3), rate, source, sources, pays, reason)


def _reason(kind: str | None, counts: Counter[str], rate: float | None, span: Judgement) -> str:
    if counts["decode_tokens"] < _MIN_TOKENS:
        return f"It takes {_MIN_TOKENS} tokens to tell."
    if span.method == "none":
        return "There is no drafter."
    if span.is_off:
        return "K is pinned to 0."
    if kind == "prediction" and not span.now.gauges.get("lookup_active"):
        return "The lookup is off, so its predictions are ignored."
    if rate is None or counts["verified_tokens"] < IDLE_SHARE * counts["decode_steps"]:
        if span.cause == "load":
            return "It gets few drafts, because they cost too much at this load."
        return "It gets few drafts, because its text repeats little" + (
            "." if span.drafts_from_text else " and `auto` seldom finds the drafter worth a step."
        )
    if rate < _LOW_ACCEPTANCE:
        cause = (
            "Its text repeats little"
            if span.drafts_from_text
            else "The drafter does not know its text"
        )
        cause = "Sampling makes its tokens hard to guess" if kind == "sampled" else cause
        return f"{cause}: {rate:.0%} of its draft tokens are accepted."
    cost = "costs" if span.speedup else "usually costs"
    return f"Its drafts are good, but a step {cost} {span.step_cost:.2f} of the baseline's."


def table(by: str, rows: Sequence[Row]) -> Iterator[str]:
    if not rows:
        needs = " The gateway must have keys, and `status` must be given one." * (by == "key")
        yield f"No request has finished that is counted by {by}.{needs}"
        return
    cells = [[by, "decode steps", "tokens a step"]]
    cells += [[row.name, f"{row.decode_steps:,}", f"{row.tokens_per_step:.2f}"] for row in rows]
    sources = ["accepted from", *map(_sources, rows)]
    verdicts = {True: "yes", False: "no.", None: "unknown."}
    notes = ["does it pay?", *(f"{verdicts[row.pays]} {row.reason or ''}".strip() for row in rows)]
    width = max(map(len, sources))
    for figures, source, note in zip(aligned(cells), sources, notes, strict=True):
        yield f"{figures}  {source:<{width}}  {note}"


def _sources(row: Row) -> str:
    return ", ".join(f"{SOURCES[name]} {share:.0%}" for name, share in row.sources.items()) or "-"
