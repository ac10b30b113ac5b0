"""The plan, the time that is left, and the budget."""

import math
import time
from collections.abc import Iterator
from statistics import mean

from ..verify.cases import VerifyOptions, rough_tokens
from .results import BASELINE, Candidate, Results
from .sweep import CONTENDERS


class Schedule:
    """Time is counted in starts and in rounds. A round is one run at each concurrency."""

    def __init__(self, results: Results, verify: VerifyOptions, budget: float | None) -> None:
        self._results, self._verify = results, verify
        self._began, self._earlier = time.monotonic(), results.seconds
        self._deadline = self._began + (budget or math.inf)

    @property
    def seconds(self) -> float:
        return self._earlier + time.monotonic() - self._began

    def plan(self) -> Iterator[str]:
        results, settings = self._results, self._results.settings
        loads = ", ".join(
            f"{level} ({count} requests)" for level, count in settings.requests.items()
        )
        yield f"The plan for {results.baseline.model}, at concurrency {loads}:"
        yield f"  {BASELINE}: first, and again at the end"
        for one in results.candidates:
            values = f"K = {', '.join(map(str, one.tokens))}" if any(one.tokens) else "as it is"
            state = " ".join(filter(None, [f"{one.status}.", one.reason]))
            yield f"  {one.name}: {values if one.status == 'waiting' else state}"
        if self._lookup_is_to_come():
            yield "  the leader, and the best model drafter: again, with the lookup"
        yield "  the winner: on a fresh start, and verified"
        starts, rounds = self._work_left()
        runs = round(rounds * len(settings.requests))
        yield f"That is about {starts} engine starts and {runs} runs, less what is pruned."

    def time_left(self) -> str:
        if not self._round_seconds():
            return ""
        seconds = min(self._cost(*self._work_left()) + self._verify_seconds(), self._remaining())
        return f" Up to {as_time(seconds)} left."

    def share_ends(self) -> float | None:
        """When the next candidate's share of the budget is spent. None if it is too small."""
        spare = self._remaining() - self._cost(2, self._last_rounds()) - self._verify_seconds()
        waiting = sum(one.status == "waiting" for one in self._results.candidates)
        waiting += self._lookup_is_to_come()
        if spare < self._cost(1, 1):
            return None
        return time.monotonic() + min(spare, max(spare / waiting, self._cost(1, 3)))

    def has_a_round_before(self, end: float) -> bool:
        return time.monotonic() + self._round_seconds() <= end

    def _remaining(self) -> float:
        return self._deadline - time.monotonic()

    def _work_left(self) -> tuple[int, float]:
        results, settings = self._results, self._results.settings
        waiting = [one for one in results.candidates if one.status == "waiting"]
        baseline = len(results.runs_of(BASELINE, "baseline")) / len(settings.requests)
        unstarted = [one for one in waiting if not results.runs_of(one.name, "sweep")]
        starts, rounds = len(unstarted) + (not baseline), sum(map(self._rounds_left, waiting))
        if self._lookup_is_to_come():
            starts, rounds = starts + 1, rounds + CONTENDERS * settings.repeats
        # The last two starts: the winner's, and the baseline's.
        confirmed = sum(run.stage == "confirm" for run in results.runs) / len(settings.requests)
        starts += (not confirmed) + (baseline <= settings.baseline_repeats)
        rounds += max(0, 2 * settings.baseline_repeats - baseline)
        return starts, rounds + max(0, settings.repeats - confirmed)

    def _lookup_is_to_come(self) -> bool:
        candidates = self._results.candidates
        able = any(c.lookup_to_try and (c.competes or c.status == "waiting") for c in candidates)
        return able and not any(one.adds_lookup_to for one in candidates)

    def _rounds_left(self, candidate: Candidate) -> float:
        settings, values = self._results.settings, len(candidate.tokens)
        done = len(self._results.runs_of(candidate.name, "sweep")) / len(settings.requests)
        return max(0, values + min(values, CONTENDERS) * (settings.repeats - 1) - done)

    def _last_rounds(self) -> int:
        return self._results.settings.repeats + self._results.settings.baseline_repeats

    def _cost(self, starts: int, rounds: float) -> float:
        # Assume the slowest start, because an engine with a drafter loads more.
        start = max((one.seconds_to_ready for one in self._results.starts), default=0)
        return starts * start + rounds * self._round_seconds()

    def _round_seconds(self) -> float:
        runs, levels = self._results.runs_of(BASELINE, "baseline"), self._results.settings.requests
        times = [[run.seconds for run in runs if run.concurrency == level] for level in levels]
        return sum(map(mean, times)) if all(times) else 0

    def _verify_seconds(self) -> float:
        speeds = [
            run.figures.tokens_per_second for run in self._results.runs_of(BASELINE, "baseline")
        ]
        alone, batched = rough_tokens(self._verify)
        servers = max(0, 2 - sum(bool(one.verify_seconds) for one in self._results.starts))
        return servers * (alone / min(speeds) + batched / max(speeds)) if speeds else 0


def as_time(seconds: float) -> str:
    minutes = round(seconds / 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min" if minutes >= 2 else f"{max(0, seconds):.0f} s"
