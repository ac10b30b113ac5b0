"""What one run measured, and the summary of its repeats that `bench --json` prints."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy

from ..client.arrivals import Arrivals
from ..client.counters import Counters
from ..client.stream import Sample


@dataclass(frozen=True)
class LoadResult:
    """One pass over the requests, at one concurrency or rate."""

    seconds: float
    # The samples are in the order of the requests.
    samples: list[Sample]
    failures: list[str]
    counters: Counters

    @property
    def tokens(self) -> int:
        return sum(sample.tokens for sample in self.samples)

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds


def percentile(values: Sequence[float], share: float) -> float:
    return float(numpy.quantile(values, share))


def summarise(pace: int | Arrivals, runs: Sequence[LoadResult]) -> dict[str, Any]:
    samples = [sample for run in runs for sample in run.samples]
    failures = Counter(reason for run in runs for reason in run.failures)
    counters = sum((run.counters for run in runs), Counters())
    speeds = [run.tokens_per_second for run in runs]
    median = statistics.median(speeds)
    arrivals = pace if isinstance(pace, Arrivals) else None
    return {
        "concurrency": None if arrivals else pace,
        "rate": arrivals and arrivals.rate,
        "speed": arrivals and arrivals.speed,
        "requests": len(samples) + failures.total(),
        "output_tokens": sum(run.tokens for run in runs),
        "output_tokens_per_second": {
            "median": median,
            "spread": (max(speeds) - min(speeds)) / median if median and len(runs) > 1 else None,
            "runs": speeds,
        },
        "time_to_first_token_ms": _milliseconds([s.first_token_seconds for s in samples]),
        "time_per_token_ms": _milliseconds([s.seconds_per_token for s in samples]),
        "acceptance_rate": counters.acceptance_rate,
        "tokens_per_step": counters.tokens_per_step,
        "prefix_cache_hit_rate": counters.prefix_cache_hit_rate,
        "failures": failures.total(),
        "failure_reasons": dict(failures.most_common()),
    }


def _milliseconds(seconds: Sequence[float | None]) -> dict[str, float | None]:
    values = [1000 * value for value in seconds if value is not None]
    shares = {"median": 0.5, "p95": 0.95}
    return {name: percentile(values, share) if values else None for name, share in shares.items()}


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lay rows out as a table whose columns are aligned on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)).rstrip() for row in rows]
