"""Render the report of `bench` as text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..client.context_filter import describe_too_long
from .results import aligned

Summary = Mapping[str, Any]

_REASONS_SHOWN = 5
_FIELDS = {
    "from_records": "Taken from the records",
    "overridden": "Overridden",
    "defaults": "By default",
}


def lines(report: Mapping[str, Any]) -> Iterator[str]:
    results = report["results"]
    yield f"{report['model']} at {report['url']}, workload {report['workload']}"
    yield from describe_sample(report)
    yield from _table(results)
    for result in results:
        for reason, count in list(result["failure_reasons"].items())[:_REASONS_SHOWN]:
            yield f"{count} failed at {_name(result)}: {reason}"
    if results[0]["rate"] or report["latency_limit_ms"] or report["first_token_limit_ms"]:
        yield from _holding(report)
    if report["too_long"]:
        yield describe_too_long(report["too_long"])


def describe_sample(report: Mapping[str, Any]) -> Iterator[str]:
    yield f"Sample: {report['sample']['description']}."
    for key, title in _FIELDS.items():
        if fields := report.get(key):
            yield f"{title}: {', '.join(f'{name} ({count})' for name, count in fields.items())}."


def _holding(report: Mapping[str, Any]) -> Iterator[str]:
    results = report["results"]
    for result in results:
        if not result["held"]:
            yield f"Not held at {_name(result)}: {result['why_not_held']}."
    kind = "rate" if results[0]["rate"] else "concurrency"
    highest = next((one for one in results if one[kind] == report[f"highest_{kind}_held"]), None)
    if highest is None:
        yield f"The lowest {kind} is not held."
    else:
        more = " No higher one was tried." if all(result["held"] for result in results) else ""
        yield f"The highest load held is {_name(highest)}.{more}"


def _name(result: Summary) -> str:
    if result["rate"] is None:
        return f"concurrency {result['concurrency']}"
    speed = f" ({result['speed']:g}x)" if result["speed"] else ""
    return f"{result['rate']:.4g} requests/s{speed}"


def _table(results: Sequence[Summary]) -> list[str]:
    rows = [
        ("", "output", "", "TTFT, ms", "TPOT, ms", "acceptance", "acceptance", ""),
        (
            "requests/s" if results[0]["rate"] else "concurrency",
            "tokens/s", "spread", "median / p95", "median / p95",
            "rate", "length", "failures",
        ),
        *map(_row, results),
    ]  # fmt: skip
    return aligned(rows)


def _row(result: Summary) -> tuple[str, ...]:
    speed = result["output_tokens_per_second"]
    return (
        _name(result).removeprefix("concurrency ").replace(" requests/s", ""),
        _cell(speed["median"], ".1f"),
        _cell(speed["spread"], ".1%"),
        " / ".join(_cell(value, ".1f") for value in result["time_to_first_token_ms"].values()),
        " / ".join(_cell(value, ".1f") for value in result["time_per_token_ms"].values()),
        _cell(result["acceptance_rate"], ".1%"),
        _cell(result["tokens_per_step"], ".2f"),
        f"{result['failures']} of {result['requests']}",
    )


def _cell(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
