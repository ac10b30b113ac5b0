"""Read speculation's counters from a server's `/metrics`."""

from collections import defaultdict
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families


@dataclass(frozen=True)
class Counters:
    accepted: float = 0
    verified: float = 0
    decode_tokens: float = 0
    decode_steps: float = 0

    def __add__(self, other: "Counters") -> "Counters":
        return Counters(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def __sub__(self, other: "Counters") -> "Counters":
        return self + Counters(*(-value for value in vars(other).values()))

    @property
    def acceptance_rate(self) -> float | None:
        return self.accepted / self.verified if self.verified > 0 else None

    @property
    def tokens_per_step(self) -> float | None:
        return self.decode_tokens / self.decode_steps if self.decode_steps > 0 else None


def parse_counters(text: str) -> Counters:
    """Draftgate's counters, or else vLLM's. Any other server's read as zero."""
    sums: defaultdict[str, float] = defaultdict(float)
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            sums[sample.name] += sample.value
    if "draftgate_decode_steps_total" in sums:
        return Counters(
            accepted=sums["draftgate_accepted_tokens_total"],
            verified=sums["draftgate_verified_tokens_total"],
            decode_tokens=sums["draftgate_decode_tokens_total"],
            decode_steps=sums["draftgate_decode_steps_total"],
        )
    first_tokens = sums["vllm:time_to_first_token_seconds_count"]
    drafted = sums["vllm:spec_decode_num_draft_tokens_total"]
    return Counters(
        accepted=sums["vllm:spec_decode_num_accepted_tokens_total"],
        verified=sums.get("vllm:spec_decode_num_verified_tokens_total", drafted),
        decode_tokens=sums["vllm:generation_tokens_total"] - first_tokens,
        decode_steps=sums["vllm:inter_token_latency_seconds_count"],
    )
