"""Estimate the work that is left, and share the budget out among the sweeps."""

import math
import time
from collections.abc import Iterator
from statistics import mean

from ..verify.cases import rough_tokens
from .measure import verify_options
from .results import Candidate, Results, Run

# It takes two settings to compare.
MIN_IN_A_ROUND = 2


class Schedule:
    """Work is counted in engine starts and in passes. A pass is one setting at every level."""

    def __init__(self, results: Results, budget: float | None) -> None:
        self._results = results
        self._origin = time.monotonic() - results.seconds
        self._deadline = results.seconds + (budget or math.inf)
        self._first_start = len(results.starts)

    @property
    def seconds(self) -> float:
        """The time spent tuning, over all resumptions. This is the package's only clock."""
        return time.monotonic() - self._origin

    def describe_plan(self) -> Iterator[str]:
        results, settings = self._results, self._results.settings
        loads = ", ".join(f"{at:g} ({count} requests)" for at, count in settings.levels.items())
        yield f"The plan for {results.baseline.model}, at {settings.level_name} {loads}:"
        for one in results.candidates:
            values = (
                f"K = {', '.join(map(str, one.tokens))}" if any(one.tokens) else "no speculation"
            )
            values += ", in turn with K = 0" * one.steered
            state = " ".join(filter(None, [f"{one.status}.", one.reason]))
            yield f"  {one.name}: {values if one.status == 'waiting' else state}"
        if self._lookup_is_to_come():
            yield "  the leader and the best model drafter: measured again, with the lookup"
        yield "  the winner: started afresh, and verified against the baseline"
        yield "  the baseline (no speculation): measured too, unless K = 0 does the same work"
        starts, passes = self._work_left()
        runs = passes * len(settings.levels)
        yield f"That is about {starts} engine starts and {runs} runs, before pruning."

    def describe_time_left(self) -> str:
        if not self._pass_seconds():
            return ""
        seconds = min(self._cost(*self._work_left()) + self._verify_seconds(), self.remaining())
        return f" Up to {as_time(seconds)} left."

    def has_room_for_a_sweep(self) -> bool:
        return self._spare() >= self._cost(1, MIN_IN_A_ROUND)

    def has_time_for(self, passes: int) -> bool:
        return self.remaining() >= self._cost(0, passes)

    def enough_seconds(self) -> float:
        """A budget for a resumption that measures all that is left, and verifies the winner."""
        results, repeats = self._results, self._results.settings.repeats
        left = [one for one in results.candidates if one.is_unfinished]
        lookups = 2 * self._lookup_is_to_come()
        # Each sweep gets an even share of the budget, so each is counted as the longest.
        longest = max([3 * repeats, *map(self._passes_left, left)])
        passes = (len(left) + lookups) * longest + 2 * self._passes_to_confirm()
        cost = self._cost(len(left) + lookups + 4, passes) + self._verify_seconds(servers=2)
        return 60 * math.ceil(cost / 60)

    def passes_that_fit(self, began: float) -> float:
        """How many more passes fit into the share of a sweep that `began` at that time.

        The spare time is shared evenly, but a share is never less than a start and a first round.
        """
        waiting = sum(one.status == "waiting" for one in self._results.candidates)
        spent, spare = self.seconds - began, self._spare()
        share = max((spare + spent) / (waiting + self._lookup_is_to_come()), self._cost(1, 3))
        return min(spare, share - spent) / (self._pass_seconds() or math.ulp(1))

    def _spare(self) -> float:
        """The time that is not needed to confirm the winner."""
        starts = self._results.starts
        compares_starts = not all(one.k0_is_baseline for one in starts)
        baseline_is_due = compares_starts and not any(one.stage == "baseline" for one in starts)
        passes = compares_starts * self._passes_to_confirm()
        passes += baseline_is_due * self._results.settings.baseline_repeats
        return self.remaining() - self._cost(2 + baseline_is_due, passes) - self._verify_seconds()

    def remaining(self) -> float:
        return self._deadline - self.seconds

    def _work_left(self) -> tuple[int, int]:
        """The starts and the passes, if nothing is pruned."""
        results = self._results
        waiting = [one for one in results.candidates if one.status == "waiting"]
        starts = sum(not self._passes_done(one) for one in waiting)
        passes = sum(map(self._passes_left, waiting))
        if self._lookup_is_to_come():
            starts, passes = starts + 1, passes + 3 * results.settings.repeats
        # Verification takes two starts: the winner's and the baseline's.
        return starts + 2 - self._servers_verified(), passes + self._passes_to_confirm()

    def _lookup_is_to_come(self) -> bool:
        candidates = self._results.candidates
        able = any(c.lookup_to_try and c.is_in_play for c in candidates)
        return able and not any(one.adds_lookup_to for one in candidates)

    def _passes_left(self, candidate: Candidate) -> int:
        """A sweep runs each value once and K=0 twice, and repeats two contenders."""
        repeats, values = self._results.settings.repeats, len(candidate.tokens)
        planned = values + 2 * candidate.steered + min(values, 2) * (repeats - 1)
        return max(0, planned - self._passes_done(candidate))

    def _passes_done(self, candidate: Candidate) -> int:
        runs = (run for run in self._results.counted_runs() if run.candidate == candidate.name)
        return sum(run.stage == "sweep" for run in runs) // len(self._results.settings.levels)

    def _passes_to_confirm(self) -> int:
        return self._results.settings.repeats + self._results.settings.baseline_repeats

    def _cost(self, starts: int, passes: float) -> float:
        # Assume the slowest start, because an engine with a drafter loads more.
        start = max((one.seconds_to_ready for one in self._results.starts), default=0)
        return starts * start + passes * self._pass_seconds()

    def _undrafted_runs(self) -> list[Run]:
        return [run for run in self._results.runs if run.tokens == 0]

    def _pass_seconds(self) -> float:
        runs, levels = self._undrafted_runs(), self._results.settings.levels
        times = [[run.seconds for run in runs if run.level == level] for level in levels]
        return sum(map(mean, times)) if all(times) else 0

    def _servers_verified(self) -> int:
        return min(
            2, sum(bool(one.verify_seconds) for one in self._results.starts[self._first_start :])
        )

    def _verify_seconds(self, servers: int | None = None) -> float:
        speeds = [run.figures.tokens_per_second for run in self._undrafted_runs()]
        alone, batched = rough_tokens(verify_options(self._results.settings))
        servers = servers or 2 - self._servers_verified()
        return servers * (alone / min(speeds) + batched / max(speeds)) if speeds else 0


def describe_enough(seconds: float, flag: str) -> str:
    return f"With {flag} {seconds / 60:.0f}m, that should be enough for the rest."


def as_time(seconds: float) -> str:
    minutes = round(seconds / 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min" if minutes >= 2 else f"{max(0, seconds):.0f} s"
