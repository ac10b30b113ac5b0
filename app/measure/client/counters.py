"""Read speculation's counters from a server's `/metrics`."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from prometheus_client.parser import text_string_to_metric_families


@dataclass(frozen=True)
class Counters:
    accepted: float = 0
    verified: float = 0
    decode_tokens: float = 0
    decode_steps: float = 0
    drafts: float = 0
    cache_hits: float = 0
    cache_queries: float = 0
    # Only Draftgate has the fields from here on.
    accepted_by_position: tuple[float, ...] = ()
    verified_by_position: tuple[float, ...] = ()
    # Draft tokens that the lookup found in the request's text, and in its prediction.
    lookup_verified: float = 0
    lookup_accepted: float = 0
    prediction_verified: float = 0
    prediction_accepted: float = 0
    lookup_errors: float = 0
    # This is a gauge, so it means nothing in a sum or a difference.
    lookup_active: float = 0
    # The requests that vLLM put back in its queue, because the KV cache was full.
    preemptions: float = 0

    def __add__(self, other: "Counters") -> "Counters":
        return self._plus(other, 1)

    def __sub__(self, other: "Counters") -> "Counters":
        return self._plus(other, -1)

    def _plus(self, other: "Counters", sign: int) -> "Counters":
        def plus(left: Any, right: Any) -> Any:
            if isinstance(left, tuple):
                return tuple(plus(*pair) for pair in zip_longest(left, right, fillvalue=0))
            return left + sign * right

        return Counters(*map(plus, vars(self).values(), vars(other).values()))

    @property
    def acceptance_rate(self) -> float | None:
        return _ratio(self.accepted, self.verified)

    @property
    def acceptance_by_position(self) -> list[float | None]:
        return list(map(_ratio, self.accepted_by_position, self.verified_by_position))

    @property
    def tokens_per_step(self) -> float | None:
        """The acceptance length."""
        return _ratio(self.decode_tokens, self.decode_steps)

    @property
    def prefix_cache_hit_rate(self) -> float | None:
        return _ratio(self.cache_hits, self.cache_queries)


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole > 0 else None


def parse_counters(text: str) -> Counters | None:
    """Read Draftgate's counters, or else vLLM's. Return None for any other server."""
    sums: defaultdict[str, float] = defaultdict(float)
    positions: defaultdict[str, defaultdict[int, float]] = defaultdict(lambda: defaultdict(float))
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            sums[sample.name] += sample.value
            if "source" in sample.labels:
                sums[f"{sample.name} {sample.labels['source']}"] += sample.value
            if "position" in sample.labels:
                positions[sample.name][int(sample.labels["position"])] += sample.value
    if not any(name.startswith(("draftgate_", "vllm:")) for name in sums):
        return None

    def by_position(name: str) -> tuple[float, ...]:
        series = positions[f"draftgate_position_{name}_tokens_total"]
        return tuple(series[position] for position in sorted(series))

    drafted_by, accepted_by = (f"draftgate_source_{n}_tokens_total" for n in ("draft", "accepted"))
    hits, queries = sums["vllm:prefix_cache_hits_total"], sums["vllm:prefix_cache_queries_total"]
    if "draftgate_decode_steps_total" in sums:
        return Counters(
            accepted=sums["draftgate_accepted_tokens_total"],
            verified=sums["draftgate_verified_tokens_total"],
            decode_tokens=sums["draftgate_decode_tokens_total"],
            decode_steps=sums["draftgate_decode_steps_total"],
            drafts=sums["draftgate_drafts_total"],
            cache_hits=hits,
            cache_queries=queries,
            accepted_by_position=by_position("accepted"),
            verified_by_position=by_position("verified"),
            lookup_verified=sums[f"{drafted_by} lookup"],
            lookup_accepted=sums[f"{accepted_by} lookup"],
            prediction_verified=sums[f"{drafted_by} prediction"],
            prediction_accepted=sums[f"{accepted_by} prediction"],
            lookup_errors=sums["draftgate_lookup_errors_total"],
            lookup_active=sums["draftgate_lookup_active"],
            preemptions=sums["vllm:num_preemptions_total"],
        )
    first_tokens = sums["vllm:time_to_first_token_seconds_count"]
    drafted = sums["vllm:spec_decode_num_draft_tokens_total"]
    return Counters(
        accepted=sums["vllm:spec_decode_num_accepted_tokens_total"],
        verified=sums.get("vllm:spec_decode_num_verified_tokens_total", drafted),
        decode_tokens=sums["vllm:generation_tokens_total"] - first_tokens,
        decode_steps=sums["vllm:inter_token_latency_seconds_count"],
        drafts=sums["vllm:spec_decode_num_drafts_total"],
        cache_hits=hits,
        cache_queries=queries,
    )
