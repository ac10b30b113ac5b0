"""Whether drafting pays, which source earns that, and the cause where it does not."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from ...defaults import MIN_DECODE_STEPS
from .snapshot import Snapshot

Verdict = Literal["no drafter", "too little data", "gains", "level", "loses", "idle", "unmeasured"]
# Why the drafter does not pay: it is nearly always wrong, it often is, or the load is too high.
Cause = Literal["wrong", "text", "load"]

SOURCES = {"model": "the drafter", "lookup": "the lookup", "prediction": "predictions"}
GAIN, _LOSS = 1.05, 0.97
_MIN_ESTIMATED_SECONDS = 2
# The thresholds of the alerts, which docs/monitoring.md explains.
IDLE_SHARE, _COLLAPSED_ACCEPTANCE = 0.1, 0.1
_STEP_COST, _STEP_COST_OF_TEXT_METHODS = 1.25, 1.03
# A drafter that gets fewer of all its tokens accepted is as good as always wrong.
_COLLAPSED_OVERALL, _MIN_TOKENS = 0.03, 100
# A drafter whose first token is right less often than this does not know the text.
_FITTING_ACCEPTANCE, _MIN_DRAFTS = 0.5, 30
_TEXT_METHODS = ("ngram", "suffix")


@dataclass(frozen=True)
class Judgement:
    now: Snapshot
    # The growth of the counters over the time that is judged.
    counts: Counter[str]

    @property
    def method(self) -> str:
        return self.now.labels["method"]

    @property
    def drafts_from_text(self) -> bool:
        return self.method in _TEXT_METHODS

    @property
    def k(self) -> int:
        return int(self.now.gauges.get("speculative_tokens", 0))

    @property
    def auto(self) -> bool:
        return bool(self.now.gauges.get("speculation_auto"))

    @property
    def pinned(self) -> bool:
        return bool(self.now.gauges.get("speculation_pinned"))

    @property
    def is_off(self) -> bool:
        """Only a pin can fix K at 0."""
        return self.method != "none" and not (self.auto or self.k)

    @property
    def tokens_per_step(self) -> float | None:
        return ratio(self.counts["decode_tokens"], self.counts["decode_steps"])

    @property
    def speedup(self) -> float | None:
        if self.counts["estimated_seconds"] < _MIN_ESTIMATED_SECONDS:
            return None
        return ratio(self.counts["baseline_seconds"], self.counts["estimated_seconds"])

    @property
    def cost_at_k_0(self) -> float:
        """The share of a step at K=0 that the drafter takes."""
        share = self.now.gauges.get("drafter_k0_share", 0)
        return share if share > 0 else 0

    @property
    def step_cost(self) -> float:
        """A step's time over the baseline's, or its usual value where that is not measured."""
        if self.speedup and self.tokens_per_step:
            return self.tokens_per_step / self.speedup
        return _STEP_COST_OF_TEXT_METHODS if self.drafts_from_text else _STEP_COST

    @property
    def verdict(self) -> Verdict:
        counts, speedup = self.counts, self.speedup
        if self.method == "none":
            return "no drafter"
        if self.is_off:
            return "idle"
        if counts["decode_steps"] < MIN_DECODE_STEPS:
            return "too little data"
        if speedup is not None and not _LOSS <= speedup <= GAIN:
            return "gains" if speedup > 1 else "loses"
        if counts["drafts"] < IDLE_SHARE * counts["decode_steps"]:
            return "idle"
        return "unmeasured" if speedup is None else "level"

    @property
    def is_judged(self) -> bool:
        return self.verdict not in ("no drafter", "too little data") and not self.is_off

    def added_by(self, source: str) -> float:
        """The tokens that a source adds to a step."""
        accepted = self.counts[f"source_accepted_tokens/{source}"]
        return ratio(accepted, self.counts["decode_steps"]) or 0

    @property
    def drafter_pays(self) -> bool | None:
        """The lookup can gain beside a drafter whose tokens do not even cover its cost at K=0."""
        if not self.is_judged:
            return None
        if self.verdict == "unmeasured":
            return False if self._has_collapsed else None
        share = self.added_by("model") / (self.tokens_per_step or 1)
        carried = self.added_by("lookup") + self.added_by("prediction") > 0
        return self.verdict == "gains" and not (
            carried and share < max(1 - _LOSS, self.cost_at_k_0)
        )

    @property
    def first_token_acceptance(self) -> float | None:
        """Of the drafter's own drafts. At K=0 they are rare, so older ones may have to count."""
        for counts in (self.counts, self.now.counters):
            if (drafts := counts["drafter_first_tokens/verified"]) >= _MIN_DRAFTS:
                return ratio(counts["drafter_first_tokens/accepted"], drafts)
        return None

    @property
    def cause(self) -> Cause | None:
        """None if the drafter pays, or too few of its drafts were verified to say why not."""
        if self.drafter_pays is not False:
            return None
        if self._has_collapsed:
            return "wrong"
        rate, counts = self.first_token_acceptance, self.counts
        finds_nothing = self.k and counts["drafts"] < IDLE_SHARE * counts["decode_steps"]
        if (self.drafts_from_text and finds_nothing) or (
            rate is not None and rate < _FITTING_ACCEPTANCE
        ):
            return "text"
        return None if rate is None else "load"

    @property
    def _has_collapsed(self) -> bool:
        if self.drafts_from_text:  # On the V2 runner these draft filler where nothing matches.
            return False
        rate, drafted = self.first_token_acceptance, self.counts["source_draft_tokens/model"]
        accepted = self.counts["source_accepted_tokens/model"]
        overall = drafted >= _MIN_TOKENS and accepted < _COLLAPSED_OVERALL * drafted
        return overall or (rate is not None and rate < _COLLAPSED_ACCEPTANCE)


def shares_by_source(accepted: Counter[str]) -> dict[str, float]:
    return {source: round(n / accepted.total(), 3) for source, n in (+accepted).most_common()}


def ratio(part: float, whole: float) -> float | None:
    return round(part / whole, 3) if whole else None
