"""All that `draftgate status` says of a gateway, as JSON and as text."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from ...config.fallback import Fallback
from ...defaults import MIN_DECODE_STEPS
from .advice import advise
from .commands import Commands
from .judgement import SOURCES, Cause, Judgement, Verdict, ratio, shares_by_source
from .learning import Learning, label_of, swaps_in
from .rows import Row, rows_by, table
from .snapshot import Snapshot

# After this long with no traffic, the summary says how old its figures are.
_STALE_SECONDS = 120


@dataclass(frozen=True)
class Saved:
    """Since the gateway started, against the baseline. It is negative for a loss."""

    hours: float
    # None on a CPU.
    gpu_hours: float | None
    # The share of the engine's working time that the speed-up estimate covers.
    coverage: float

    @classmethod
    def of(cls, now: Snapshot) -> "Saved | None":
        counters, gpus = now.counters, now.gauges.get("engine_gpus", 0)
        if not (counters["estimated_seconds"] and counters["busy_seconds"]):
            return None
        hours = (counters["baseline_seconds"] - counters["estimated_seconds"]) / 3600
        coverage = min(1, counters["estimated_seconds"] / counters["busy_seconds"])
        return cls(round(hours, 6), round(hours * gpus, 6) if gpus else None, round(coverage, 3))

    def __str__(self) -> str:
        hours = self.gpu_hours or self.hours
        amount = f"{abs(hours):,.1f}" if abs(hours) >= 1 else f"{abs(hours):.4f}"
        unit = "hours of this CPU" if self.gpu_hours is None else "GPU-hours"
        saved = f"{amount} {unit}" if hours >= 0 else f"nothing, and lost {amount} {unit},"
        return f"{saved} since the start. That covers {self.coverage:.0%} of the working time."


@dataclass(frozen=True)
class Status:
    model: str
    method: str
    ready: bool
    auto: bool
    pinned: bool
    num_speculative_tokens: int
    lookup: bool
    verdict: Verdict
    speedup: float | None
    baseline: str
    decode_steps: int
    tokens_per_step: float | None
    acceptance_rate: float | None
    # Each source's share of the accepted tokens, and the tokens that it adds to a step.
    sources: dict[str, float]
    tokens_added: dict[str, float]
    drafter_pays: bool | None
    cause: Cause | None
    summary: str
    drafter_summary: str | None
    advice: str
    command: str | None
    fallback: Fallback | None
    checkpoint: str | None
    # These count from the gateway's start.
    saved: Saved | None
    swaps: dict[str, int]
    learning: Learning | None
    # The drafter's share of the KV cache, or None if it has none or that is unknown.
    cache_share: float | None
    by: str | None
    rows: list[Row] | None

    def as_json(self) -> dict[str, Any]:
        return {"version": 1, **asdict(self)}

    def lines(self) -> Iterator[str]:
        yield f"Running:  {self._running()}"
        if self.fallback:
            yield f"Warning:  {self.fallback}"
        yield f"Drafting: {self.summary}"
        if self.drafter_summary:
            yield f"Drafter:  {self.drafter_summary}"
        added = self.tokens_added
        if added and (self.lookup or added["lookup"] or added["prediction"]):
            predicted = f", and predictions {added['prediction']:.2f}" * bool(added["prediction"])
            yield f"Lookup:   adds {added['lookup']:.2f} tokens a step{predicted}."
        if self.saved:
            yield f"Saved:    {self.saved}"
        if self.cache_share:
            yield f"KV cache: the drafter takes about {self.cache_share:.0%} of it"
        if self.learning:
            yield from self.learning.lines()
        swaps = [f"{n} {outcome.replace('_', ' ')}" for outcome, n in self.swaps.items() if n]
        if swaps or self.learning:
            yield f"Swaps:    {', '.join(swaps) or 'none yet'}"
        yield f"Next:     {self.advice}"
        if self.command:
            yield f"          {self.command}"
        if self.by:
            yield from ("", *table(self.by, self.rows or ()))

    def _running(self) -> str:
        running = f"{self.model} with no drafter"
        if self.method != "none":
            how = "auto" if self.auto else "pinned" if self.pinned else "fixed"
            running = f"{self.model} with {self.method}, K={self.num_speculative_tokens} ({how})"
        if self.checkpoint:
            running += f", checkpoint {self.checkpoint}"
        return running + ", and the lookup" * self.lookup + ", not ready" * (not self.ready)


def assess(
    now: Snapshot, url: str, earlier: Snapshot | None = None, by: str | None = None
) -> Status:
    """Judge the time since `earlier`, or else the gateway's latest traffic."""
    counts = now.counters - earlier.counters if earlier else now.latest or now.counters
    judged = Judgement(now, counts)
    advice, cache_share = (
        advise(judged, Commands(url, now)),
        now.gauges.get("drafter_cache_share", 0),
    )
    added = {source: judged.added_by(source) for source in SOURCES} if judged.is_judged else {}
    accepted = Counter({source: counts[f"source_accepted_tokens/{source}"] for source in added})
    return Status(
        model=now.labels["model"],
        method=judged.method,
        ready=bool(now.gauges.get("ready")),
        auto=judged.auto,
        pinned=judged.pinned,
        num_speculative_tokens=judged.k,
        lookup=bool(now.gauges.get("lookup_active")),
        verdict=judged.verdict,
        speedup=judged.speedup if judged.is_judged else None,
        baseline=now.labels.get("baseline", "unmeasured"),
        decode_steps=int(counts["decode_steps"]),
        tokens_per_step=judged.tokens_per_step,
        acceptance_rate=ratio(counts["accepted_tokens"], counts["verified_tokens"]),
        sources=shares_by_source(accepted),
        tokens_added=added,
        drafter_pays=judged.drafter_pays,
        cause=judged.cause,
        summary=_summary(judged),
        drafter_summary=_drafter_summary(judged) if judged.is_judged else None,
        advice=advice.text,
        command=advice.command,
        fallback=_fallback(now),
        checkpoint=label_of("drafter_info", now.gauges),
        saved=Saved.of(now),
        swaps=swaps_in(now.counters),
        learning=Learning.of(now.gauges, now.counters),
        cache_share=cache_share if cache_share > 0 else None,
        by=by,
        rows=rows_by(by, judged) if by else None,
    )


def _fallback(now: Snapshot) -> Fallback | None:
    if not now.gauges.get("start_fallback"):
        return None
    dropped: Any = now.labels.get("dropped", "").split(",")
    return Fallback(dropped, now.labels.get("cause", ""))


def _summary(judged: Judgement) -> str:
    verdict, counts, steps = judged.verdict, judged.counts, judged.counts["decode_steps"]
    if verdict == "no drafter":
        return "none."
    if judged.is_off:
        return f"idle: K is pinned to 0, so nothing is drafted.{_cost_at_k_0(judged)}"
    if verdict == "too little data":
        return f"too little data: {steps:.0f} decode steps, and {MIN_DECODE_STEPS} are needed."
    rest = f"A step gives {judged.tokens_per_step:.2f} tokens."
    if (age := judged.now.gauges.get("latest_age_seconds", 0)) > _STALE_SECONDS:
        rest += f" That traffic ended {age / 60:.0f} minutes ago."
    if verdict == "idle":
        return f"idle: {counts['drafts'] / steps:.0%} of steps had a draft. {rest}"
    if judged.speedup is None:
        return f"its gain is unmeasured, for lack of steady timings at K=0. {rest}"
    credit = ", from the lookup alone" * (verdict == "gains" and not judged.drafter_pays)
    speed = f"decoding is about {judged.speedup:.2f}x as fast as with no speculation"
    return f"{verdict}{credit}: {speed}. {rest}"


def _drafter_summary(judged: Judgement) -> str:
    accepted, drafted = (judged.counts[f"source_{n}_tokens/model"] for n in ("accepted", "draft"))
    text = (
        f"adds {judged.added_by('model'):.2f} tokens a step: "
        f"{accepted:,.0f} of its {drafted:,.0f} tokens were accepted."
    )
    if judged.drafter_pays is not False:
        return text
    rate = judged.first_token_acceptance
    first = "" if rate is None else f" Its first token is right {rate:.0%} of the time."
    misfit = "the text repeats little" if judged.drafts_from_text else "it does not know this text"
    because = {
        "wrong": ", because it is nearly always wrong",
        "text": f", because {misfit}",
        "load": ", because its steps cost too much on this machine at this load",
        None: "",
    }[judged.cause]
    return f"{text} It does not pay{because}.{first}{_cost_at_k_0(judged)}"


def _cost_at_k_0(judged: Judgement) -> str:
    share = judged.cost_at_k_0
    return f" Even at K=0, the drafter takes {share:.0%} of a step." * (share >= 0.01)
