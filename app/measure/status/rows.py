"""`status --by`: whether drafting pays for each key's name, or each kind of request."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..bench.results import aligned
from .judgement import GAIN, IDLE_SHARE, SOURCES, Judgement, ratio, shares_by_source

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


def rows_by(by: str, judged: Judgement) -> list[Row]:
    """The busiest comes first."""
    groups = judged.now.groups.items()
    rows = (_row(by, name, counts, judged) for name, counts in groups if counts["decode_steps"])
    return sorted(rows, key=lambda row: (-row.decode_steps, row.name))


def _row(by: str, name: str, counts: Counter[str], judged: Judgement) -> Row:
    steps = counts["decode_steps"]
    accepted = Counter({s: counts[f"{s}_accepted_tokens"] for s in ("lookup", "prediction")})
    accepted["model"] = counts["accepted_tokens"] - accepted.total()
    sources, tokens = shares_by_source(+accepted), counts["decode_tokens"] / steps
    rate = ratio(counts["accepted_tokens"], counts["verified_tokens"])
    # A request shares its steps with the whole batch, so it bears the cost of the mean step.
    pays = (
        tokens > GAIN * max(1, judged.step_cost) if counts["decode_tokens"] >= _MIN_TOKENS else None
    )
    reason = None if pays else _reason(name if by == "kind" else None, counts, rate, judged)
    source = next(iter(sources), None)
    return Row(name, int(steps), round(tokens, 3), rate, source, sources, pays, reason)


def _reason(kind: str | None, counts: Counter[str], rate: float | None, judged: Judgement) -> str:
    if counts["decode_tokens"] < _MIN_TOKENS:
        return f"It takes {_MIN_TOKENS} tokens to tell."
    if judged.method == "none":
        return "There is no drafter."
    if judged.is_off:
        return "K is pinned to 0."
    if kind == "prediction" and not judged.now.gauges.get("lookup_active"):
        return "The lookup is off, so its predictions are ignored."
    if rate is None or counts["verified_tokens"] < IDLE_SHARE * counts["decode_steps"]:
        if judged.cause == "load":
            return "It gets few drafts, because they cost too much at this load."
        return "It gets few drafts, because its text repeats little" + (
            "." if judged.drafts_from_text else " and `auto` seldom finds the drafter worth a step."
        )
    if rate < _LOW_ACCEPTANCE:
        cause = (
            "Its text repeats little"
            if judged.drafts_from_text
            else "The drafter does not know its text"
        )
        return f"{cause}: {rate:.0%} of its draft tokens are accepted."
    cost = "costs" if judged.speedup else "usually costs"
    return f"Its drafts are good, but a step {cost} {judged.step_cost:.2f} of the baseline's."


def table(by: str, rows: Sequence[Row]) -> Iterator[str]:
    if not rows:
        needs = " Rows by key need a gateway with keys, and a valid --api-key." * (by == "key")
        yield f"No request has finished since the start, or since K was last pinned.{needs}"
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
