"""Choose requests from a workload that is too large to hold."""

import heapq
import logging
import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate

from ..errors import UsageError
from ..utils.text import printable
from .prompt import Group, Prompt
from .proportion import in_proportion
from .reading import Reading, open_workload
from .selection import EVERYTHING, Selection

logger = logging.getLogger(__name__)

# Turns are drawn in runs of this many. Whole conversations would leave a small sample with only
# one or two, and single turns would never meet the prefix cache as they do in production.
TURNS_IN_A_RUN = 4
_EARLIEST = (-math.inf, 0)

# The requests of each record.
Requests = Iterable[list[Prompt]]


@dataclass(frozen=True)
class Workload:
    prompts: list[Prompt]
    # The requests in the whole workload, and the records that could not be read.
    total: int
    skipped: int
    # How the prompts were chosen, as in "drawn with seed 0".
    method: str
    # The whole workload's requests, by key and kind.
    groups: Counter[Group] = field(default_factory=Counter)
    # The sequences in flight that 95% of a recording's requests met at most.
    busy_load: int | None = None

    def describe(self) -> str:
        noun = "request" if self.total == 1 else "requests"
        text = f"{len(self.prompts):,} of {self.total:,} {noun}, {self.method}"
        return f"{text}; records skipped: {self.skipped:,}" if self.skipped else text


def sample_workload(
    name: str,
    count: int,
    *,
    seed: int = 0,
    in_order: bool = False,
    contiguous: bool = False,
    covering: int | None = None,
    selection: Selection = EVERYTHING,
) -> Workload:
    """Draw at most `count` requests. `contiguous` takes consecutive arrivals, sorted by time.

    In a random draw, the first `covering` have each key and kind. The default is all of them.
    """
    reading = open_workload(name, selection)
    path, method = reading.path, "the first in order" if in_order else f"drawn with seed {seed}"
    if not contiguous:
        runs = (run for requests in reading for run in _runs(requests))
        prompts = _first(
            reading if in_order else in_proportion(runs, count, covering or count, seed), count
        )
    elif in_order:
        prompts, method = _window(reading, count), "the earliest arrivals"
    elif path.is_file() or path.is_dir():
        prompts = _window(Reading(path, selection), count, _window_start(reading, count, seed))
        method = f"consecutive arrivals, {method}"
    else:
        raise UsageError(f"A pipe such as {path} cannot be read twice for its times. Name a file.")
    if contiguous and reading.clock.fault and reading.clock.faults >= reading.timed_requests:
        raise UsageError(printable(f"{path}, {reading.clock.fault}"))
    reading.warn()
    if contiguous and not reading.timed_requests:
        raise UsageError(
            f"The workload {name} has no arrival times for --arrivals to replay. Use --rate, "
            'give each record a "timestamp", or record traffic with `draftgate serve --record DIR`.'
        )
    if contiguous and (untimed := reading.requests - reading.timed_requests):
        logger.warning("%s: requests with no time are left out: %d.", printable(name), untimed)
    method += f", from those{selection}" * (selection != EVERYTHING)
    busy_load = _busy_load(reading.in_flight)
    return Workload(prompts, reading.requests, reading.skipped, method, reading.groups, busy_load)


def _busy_load(in_flight: Counter[int]) -> int | None:
    loads, enough = sorted(in_flight), 0.95 * in_flight.total()
    reached = accumulate(in_flight[load] for load in loads)
    return next((load for load, count in zip(loads, reached, strict=True) if count >= enough), None)


def _first(records: Requests, count: int) -> list[Prompt]:
    """Read the other records too, so that they are counted."""
    prompts: list[Prompt] = []
    for requests in records:
        prompts += requests[: count - len(prompts)]
    return prompts


def _runs(requests: list[Prompt]) -> Iterator[list[Prompt]]:
    if requests[0].conversation is None:
        yield from ([prompt] for prompt in requests)
    elif len(requests) <= TURNS_IN_A_RUN or any(prompt.follows for prompt in requests):
        yield requests
    else:
        for start in range(0, len(requests), TURNS_IN_A_RUN):
            run = requests[start : start + TURNS_IN_A_RUN]
            yield [replace(prompt, conversation=run[0].where) for prompt in run]


def _window_start(records: Requests, count: int, seed: int) -> tuple[float, int]:
    """Choose a random arrival that `count` - 1 others follow, or else the earliest."""
    chance = random.Random(seed).random
    latest: list[tuple[tuple[float, int], bool]] = []
    start, candidates = _EARLIEST, 0
    for place, prompt in _arrivals(records):
        heapq.heappush(latest, (place, prompt.follows))
        if len(latest) >= count:
            candidate, follows = heapq.heappop(latest)
            candidates += not follows  # Such a turn cannot be sent without those before it.
            if not follows and chance() * candidates < 1:
                start = candidate
    return start


def _window(records: Requests, count: int, start: tuple[float, int] = _EARLIEST) -> list[Prompt]:
    later = (arrival for arrival in _arrivals(records) if arrival[0] >= start)
    return [prompt for _, prompt in heapq.nsmallest(count, later, key=lambda one: one[0])]


def _arrivals(records: Requests) -> Iterator[tuple[tuple[float, int], Prompt]]:
    """The number keeps the file's order among requests of the same time."""
    prompts = (prompt for requests in records for prompt in requests)
    for number, prompt in enumerate(prompts):
        if prompt.arrived_at is not None:
            yield (prompt.arrived_at, number), prompt
