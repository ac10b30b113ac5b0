"""`draftgate status`: tell from `/metrics` alone whether a gateway's drafter makes it faster."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any, Literal

import httpx
from prometheus_client.parser import text_string_to_metric_families

from ..config.fallback import Fallback
from ..errors import DraftgateError
from .client.endpoint import Endpoint
from .client.stream import describe_error
from .status_learning import Learning, awaits_promotion, label_of, swaps_in

Verdict = Literal["no drafter", "too little data", "gains", "level", "loses", "idle", "unmeasured"]

MIN_DECODE_STEPS = 200
_MIN_ESTIMATED_SECONDS = 2
_GAIN, _LOSS = 1.05, 0.97
# The thresholds of the alerts, which docs/monitoring.md explains.
_IDLE_SHARE, _COLLAPSED_ACCEPTANCE, _LOSING_TOKENS_PER_STEP = 0.9, 0.1, 1.25
_TEXT_METHODS = ("ngram", "suffix")
_TRAINABLE_METHODS = ("eagle3", "dflash", "dspark", "mtp", "draft-model")
_SPLIT_BY = ("source", "k", "position", "checkpoint", "outcome", "state", "at")
_SOURCES = {"model": "the drafter", "lookup": "the lookup", "prediction": "predictions"}
_TUNE = "record traffic with `serve --record DIR`, then run `draftgate tune --workload DIR`"
_USE_AUTO = "Use `--spec-tokens auto`, which measures the gain and follows the load."


@dataclass(frozen=True)
class Snapshot:
    """Draftgate's series without their prefix, as `name` or `name/label value`."""

    labels: dict[str, str]
    gauges: dict[str, float]
    counters: Counter[str]

    @classmethod
    def parse(cls, text: str) -> "Snapshot | None":
        """Return None if the server is not Draftgate."""
        snapshot = cls({}, {}, Counter())
        try:
            families = list(text_string_to_metric_families(text))
        except ValueError:
            return None
        for family in families:
            for sample in family.samples if family.name.startswith("draftgate_") else ():
                name = sample.name.removeprefix("draftgate_").removesuffix("_total")
                snapshot.labels.update(sample.labels)
                for label in _SPLIT_BY:
                    name += f"/{sample.labels[label]}" if label in sample.labels else ""
                if family.type == "gauge":
                    snapshot.gauges[name] = sample.value
                elif family.type == "counter":
                    snapshot.counters[name] += sample.value  # type: ignore[assignment]
        complete = "decode_steps" in snapshot.counters and {"model", "method"} <= {*snapshot.labels}
        return snapshot if complete else None

    def restarted_since(self, earlier: "Snapshot") -> bool:
        return self.counters["decode_steps"] < earlier.counters["decode_steps"]


@dataclass(frozen=True)
class Status:
    model: str
    method: str
    ready: bool
    auto: bool
    num_speculative_tokens: int
    lookup: bool
    verdict: Verdict
    speedup: float | None
    baseline: str
    decode_steps: int
    tokens_per_step: float | None
    acceptance_rate: float | None
    # Each source's share of the accepted tokens.
    sources: dict[str, float]
    summary: str
    advice: str
    fallback: Fallback | None
    checkpoint: str | None
    # These count from the gateway's start, even under `--watch`.
    swaps: dict[str, int]
    learning: Learning | None
    # The drafter's share of the KV cache, or None if it has none or that is unknown.
    cache_share: float | None

    def as_json(self) -> dict[str, Any]:
        return {"version": 1, **asdict(self)}

    def lines(self) -> list[str]:
        running = f"{self.model} with no drafter"
        if self.method != "none":
            tokens = self.num_speculative_tokens
            running = f"{self.model} with {self.method}, K={tokens}{' (auto)' * self.auto}"
        if self.checkpoint:
            running += f", checkpoint {self.checkpoint}"
        running += ", and the lookup" * self.lookup + ", not ready" * (not self.ready)
        lines = [f"Running:  {running}", f"Drafting: {self.summary}"]
        if self.fallback:
            lines.insert(1, f"Warning:  {self.fallback}")
        if shares := [f"{_SOURCES.get(s, s)} {share:.0%}" for s, share in self.sources.items()]:
            lines.append(f"Accepted: from {', '.join(shares)}")
        if self.cache_share:
            lines.append(f"KV cache: the drafter takes about {self.cache_share:.0%} of it")
        if self.learning:
            lines += self.learning.lines()
        swaps = [f"{n} {outcome.replace('_', ' ')}" for outcome, n in self.swaps.items() if n]
        if swaps or self.learning:
            lines.append(f"Swaps:    {', '.join(swaps) or 'none yet'}")
        return [*lines, f"Next:     {self.advice}"]


async def scrape(gateway: Endpoint) -> Snapshot:
    url = f"{gateway.root}/metrics"
    try:
        async with gateway.client() as client:
            response = await client.get(url)
    except httpx.HTTPError as error:
        cause = describe_error(error)
        raise DraftgateError(f"Cannot reach {url}: {cause}. Check --url.") from error
    if response.status_code == httpx.codes.UNAUTHORIZED:
        raise DraftgateError(f"{url} needs a key. Give it with --api-key or DRAFTGATE_API_KEY.")
    if (snapshot := Snapshot.parse(response.text) if response.is_success else None) is None:
        raise DraftgateError(
            f"{url} has none of Draftgate's metrics (HTTP {response.status_code}). "
            "Point --url at the gateway itself, not at a router or another server."
        )
    return snapshot


def assess(now: Snapshot, earlier: Snapshot | None = None) -> Status:
    """Judge the time since `earlier`, or else since the gateway started."""
    counts = now.counters - earlier.counters if earlier else now.counters
    method, baseline = now.labels["method"], now.labels.get("baseline", "unmeasured")
    speedup = None
    if counts["estimated_seconds"] >= _MIN_ESTIMATED_SECONDS:
        speedup = _ratio(counts["baseline_seconds"], counts["estimated_seconds"])
    verdict = _verdict(method, counts, speedup)
    enough = verdict != "too little data"
    accepted = Counter({source: counts[f"source_accepted_tokens/{source}"] for source in _SOURCES})
    sources = {s: round(n / accepted.total(), 3) for s, n in accepted.most_common() if n and enough}
    cache_share = now.gauges.get("drafter_cache_share", 0)
    return Status(
        model=now.labels["model"],
        method=method,
        ready=bool(now.gauges.get("ready")),
        auto=bool(now.gauges.get("speculation_auto")),
        num_speculative_tokens=int(now.gauges.get("speculative_tokens", 0)),
        lookup=bool(now.gauges.get("lookup_active")),
        verdict=verdict,
        speedup=speedup if enough else None,
        baseline=baseline,
        decode_steps=int(counts["decode_steps"]),
        tokens_per_step=_ratio(counts["decode_tokens"], counts["decode_steps"]),
        acceptance_rate=_ratio(counts["accepted_tokens"], counts["verified_tokens"]),
        sources=sources,
        summary=_summary(verdict, counts, speedup, baseline),
        advice=_advice(verdict, now, counts),
        fallback=_fallback(now),
        checkpoint=label_of("drafter_info", now.gauges),
        swaps=swaps_in(now.counters),
        learning=Learning.of(now.gauges, now.counters),
        cache_share=cache_share if cache_share > 0 else None,
    )


def _fallback(now: Snapshot) -> Fallback | None:
    if not now.gauges.get("start_fallback"):
        return None
    dropped: Any = now.labels.get("dropped", "").split(",")
    return Fallback(dropped, now.labels.get("cause", ""))


def _verdict(method: str, counts: Counter[str], speedup: float | None) -> Verdict:
    if method == "none":
        return "no drafter"
    if counts["decode_steps"] < MIN_DECODE_STEPS:
        return "too little data"
    if speedup is not None and not _LOSS <= speedup <= _GAIN:
        return "gains" if speedup > 1 else "loses"
    if counts["drafts"] < (1 - _IDLE_SHARE) * counts["decode_steps"]:
        return "idle"
    return "unmeasured" if speedup is None else "level"


def _summary(verdict: Verdict, counts: Counter[str], speedup: float | None, baseline: str) -> str:
    steps = counts["decode_steps"]
    if verdict == "no drafter":
        return "none."
    if verdict == "too little data":
        return f"too little data: {steps:.0f} decode steps, and {MIN_DECODE_STEPS} are needed."
    tokens = f"A step gives {counts['decode_tokens'] / steps:.2f} tokens."
    if verdict == "idle":
        return f"idle: {counts['drafts'] / steps:.0%} of steps had a draft. {tokens}"
    if speedup is None:
        return f"its gain is unmeasured, because K=0 has not been timed. {tokens}"
    bias = " The drafter also runs at K=0, so the true figure is lower."
    bias *= baseline == "k0_drafter_running"
    return f"{verdict}: decoding is about {speedup:.2f}x as fast as at K=0. {tokens}{bias}"


def _advice(verdict: Verdict, now: Snapshot, counts: Counter[str]) -> str:
    auto, method = now.gauges.get("speculation_auto"), now.labels["method"]
    state = label_of("learning_state", now.gauges)
    if not now.gauges.get("ready"):
        return "Wait until it is ready, or read its log."
    if state == "failed":
        return (
            "The trainer failed. Read the cause in the gateway's log. "
            "Serving goes on, and the trainer restarts by itself."
        )
    if now.gauges.get("start_fallback"):
        return "Fix the error of the first start, or report it with the log. Then restart."
    if now.counters["policy_errors"] and not auto:
        return "Steering failed, so K is fixed. Report the error in the log, and restart."
    if now.counters["lookup_errors"] and not now.gauges.get("lookup_active"):
        return "The lookup failed, and is off. Report the error in the log, and restart."
    if verdict == "no drafter":
        return f"To see whether a drafter would make it faster, {_TUNE}."
    if verdict == "too little data":
        return "Send it traffic, and ask again."
    if method not in _TEXT_METHODS and _has_collapsed(counts):
        if awaits_promotion(now.gauges, now.counters):
            wait = f"No checkpoint has been promoted yet. {_while_learning(state)}"
            return wait if auto else f"{wait} {_USE_AUTO}"
        return "The drafter is nearly always wrong. Run `draftgate check`, then `draftgate verify`."
    learns = state not in (None, "off")
    if verdict == "gains":
        return "No change is needed." + f" To compare other drafters, {_TUNE}." * (not learns)
    if not auto:
        low = counts["decode_tokens"] < _LOSING_TOKENS_PER_STEP * counts["decode_steps"]
        doubt = "With so few tokens per step, a gain is unlikely. " * (
            low and verdict == "unmeasured"
        )
        return f"{doubt}{_USE_AUTO}"
    if verdict == "unmeasured":
        return "Ask again after more traffic. `auto` times K=0 by itself."
    if learns:
        return f"The drafter gains nothing at this load so far. {_while_learning(state)}"
    # A gateway with no such series is too old to have the flag.
    learn = "`serve --learn DIR` would train it on this traffic. "
    learn *= state == "off" and method in _TRAINABLE_METHODS
    compare = f"To compare others and the baseline, {_TUNE}."
    return f"This drafter gains nothing at this load. {learn}{compare}"


def _while_learning(state: str | None) -> str:
    if state == "paused":
        return f"The trainer has stopped gaining, so to compare other drafters, {_TUNE}."
    if state == "following":
        return "Another replica trains it, so ask that one."
    return "It is still learning, so keep the traffic coming, and ask again later."


def _has_collapsed(counts: Counter[str]) -> bool:
    verified = counts["position_verified_tokens/1"]
    accepted = counts["position_accepted_tokens/1"]
    return verified >= MIN_DECODE_STEPS / 2 and accepted < _COLLAPSED_ACCEPTANCE * verified


def _ratio(part: float, whole: float) -> float | None:
    return round(part / whole, 3) if whole else None
