"""Decide whether a server holds a load: no failure, latency within the limits, and no backlog."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import median

from ..client.arrivals import Arrivals
from .results import LoadResult, percentile

# Answers may come this much slower than requests, since a finite run always shows some drift.
_TOLERANCE = 0.1
# Fewer requests cannot show whether a backlog grows.
MIN_REQUESTS = 16
# Until the first answers are out the batch only grows, so that must be a small part of a run.
_MAX_ANSWER_SHARE = 0.5


@dataclass(frozen=True)
class Limits:
    """The limits on the p95 TPOT and the p95 TTFT, in milliseconds."""

    token_ms: float | None = None
    first_token_ms: float | None = None


def why_not_held(
    runs: Sequence[LoadResult], arrivals: Arrivals | None, limits: Limits
) -> str | None:
    """Return None if the load is held. `runs` are repeats. A closed loop has no `arrivals`."""
    if failures := sum(len(run.failures) for run in runs):
        return f"{failures} of its requests failed"
    samples = [sample for run in runs for sample in run.samples]
    for name, limit, seconds in (
        ("TPOT", limits.token_ms, [s.seconds_per_token or 0 for s in samples]),
        ("TTFT", limits.first_token_ms, [s.first_token_seconds for s in samples]),
    ):
        if limit is not None and (p95 := 1000 * percentile(seconds, 0.95)) > limit:
            return f"the p95 {name} is {p95:,.1f} ms, over the limit of {limit:g} ms"
    return None if arrivals is None else _why_behind(runs, arrivals)


def highest_held(reasons: Mapping[float, str | None]) -> float | None:
    """`reasons` has `why_not_held` for each load. One held above one that was not is ignored."""
    return max(takewhile(lambda load: reasons[load] is None, sorted(reasons)), default=None)


def _why_behind(runs: Sequence[LoadResult], arrivals: Arrivals) -> str | None:
    span = max(arrivals.times)
    if len(arrivals.times) < MIN_REQUESTS:
        return f"it takes {MIN_REQUESTS} requests to tell whether a backlog grows. Raise --requests"
    answer_seconds = median(s.seconds for run in runs for s in run.samples)
    if answer_seconds > _MAX_ANSWER_SHARE * span:
        return (
            f"an answer took {answer_seconds:.1f} s and all arrived within {span:.1f} s. "
            "The server is overloaded, or the run needs more --requests"
        )
    if (growth := median(_backlog_growth(run, arrivals) for run in runs)) > _TOLERANCE:
        reason = f"the backlog grows: answers fall {growth:.2f} s further behind each second"
        pairs = (pair for run in runs for pair in zip(run.samples, arrivals.times, strict=True))
        if waited := sum(sample.due_seconds > time for sample, time in pairs):
            reason += f", and {waited} turns had to wait for their conversation's last answer"
        return reason
    return None


def _backlog_growth(run: LoadResult, arrivals: Arrivals) -> float:
    """How fast the nth answer falls behind the nth arrival, from the second quarter to the last.

    Pairing them by rank evens out the answers' lengths. The scheduled times count, so turns that
    wait for their conversation's last answer are a backlog too.
    """
    arrived = sorted(arrivals.times)
    answered = sorted(sample.due_seconds + sample.seconds for sample in run.samples)
    behind = [end - start for start, end in zip(arrived, answered, strict=True)]
    quarter = len(arrived) // 4

    def rise(values: Sequence[float]) -> float:
        return median(values[-quarter:]) - median(values[quarter : 2 * quarter])

    # Recorded requests may come in one burst, so the time between the quarters has a floor.
    return rise(behind) / max(rise(arrived), arrived[-1] / 4)
