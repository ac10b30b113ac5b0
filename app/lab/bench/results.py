"""What a run measured, summed up as JSON or a table."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..client.counters import Counters
from ..client.stream import Sample


@dataclass(frozen=True)
class LoadResult:
    """One pass over the requests, at one concurrency."""

    seconds: float
    # In the order of the requests.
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
    """Between the two nearest values, as numpy does it."""
    ordered = sorted(values)
    place = (len(ordered) - 1) * share
    low, high = ordered[math.floor(place)], ordered[math.ceil(place)]
    return low + (high - low) * (place % 1)


def summarise(concurrency: int, runs: Sequence[LoadResult]) -> dict[str, Any]:
    samples = [sample for run in runs for sample in run.samples]
    failures = Counter(reason for run in runs for reason in run.failures)
    counters = sum((run.counters for run in runs), Counters())
    speeds = [run.tokens_per_second for run in runs]
    median = statistics.median(speeds)
    return {
        "concurrency": concurrency,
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


def table(summaries: Sequence[dict[str, Any]]) -> str:
    rows = [
        ("", "output", "", "first token, ms", "per token, ms", "", "tokens", ""),
        (
            "concurrency", "tokens/s", "spread", "median / p95", "median / p95",
            "acceptance", "per step", "failures",
        ),
        *map(_row, summaries),
    ]  # fmt: skip
    lines = aligned(rows)
    for summary in summaries:
        for reason, count in list(summary["failure_reasons"].items())[:5]:
            lines.append(f"{count} failed at concurrency {summary['concurrency']}: {reason}")
    return "\n".join(lines)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)).rstrip() for row in rows]


def _row(summary: dict[str, Any]) -> tuple[str, ...]:
    speed = summary["output_tokens_per_second"]
    return (
        str(summary["concurrency"]),
        _cell(speed["median"], ".1f"),
        _cell(speed["spread"], ".1%"),
        " / ".join(_cell(value, ".1f") for value in summary["time_to_first_token_ms"].values()),
        " / ".join(_cell(value, ".1f") for value in summary["time_per_token_ms"].values()),
        _cell(summary["acceptance_rate"], ".1%"),
        _cell(summary["tokens_per_step"], ".2f"),
        f"{summary['failures']} of {summary['requests']}",
    )


def _cell(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
