"""Warm a server up, then measure it at each concurrency or rate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from secrets import token_hex
from typing import Any

from tqdm import tqdm

from ..client.arrivals import Arrivals
from ..client.endpoint import Endpoint
from ..client.load import run_load
from ..client.spec import LoadSpec
from .holding import Limits, why_not_held
from .results import LoadResult, summarise

WARM_UP_TOKENS = 16
_OPEN_LOOP_WARM_UP = 4


@dataclass(frozen=True)
class Level:
    """One load to measure."""

    requests: int
    # The concurrency, or the arrival times.
    pace: int | Arrivals

    def __str__(self) -> str:
        if isinstance(self.pace, Arrivals):
            return f"{self.pace.rate:.4g} requests/s"
        return f"concurrency {self.pace}"


async def bench(
    endpoint: Endpoint,
    load: LoadSpec,
    levels: Sequence[Level],
    repeats: int,
    warm_up: int | None,
    limits: Limits,
) -> list[dict[str, Any]]:
    """If `load` has a salt, each run gets a new one."""

    def salted(spec: LoadSpec) -> LoadSpec:
        return replace(spec, salt=spec.salt and f"{spec.salt}-{token_hex(4)}")

    concurrencies = [one.pace for one in levels if isinstance(one.pace, int)] or [
        _OPEN_LOOP_WARM_UP
    ]
    warm_ups = {one: one if warm_up is None else warm_up for one in concurrencies}
    # The warm-up takes the last prompts, so that the measured ones stay out of the prefix cache.
    alone = [replace(prompt, conversation=None) for prompt in reversed(load.prompts)]
    lengths = [min(load.length(prompt), WARM_UP_TOKENS) for prompt in alone]
    short = replace(load, prompts=alone, lengths=lengths)
    runs: list[list[LoadResult]] = [[] for _ in levels]
    total = sum(warm_ups.values()) + repeats * sum(level.requests for level in levels)
    with tqdm(total=total, unit="request", desc="warm-up", leave=False, mininterval=0.5) as bar:
        for concurrency, count in warm_ups.items():
            await run_load(endpoint, salted(short), count, concurrency, bar.update)
        # Each repeat visits every level, so that a drifting machine treats them alike.
        for repeat in range(repeats):
            for level, results in zip(levels, runs, strict=True):
                bar.set_description(f"run {repeat + 1} of {repeats}, {level}")
                run = await run_load(endpoint, salted(load), level.requests, level.pace, bar.update)
                results.append(run)
    return [_judged(level, results, limits) for level, results in zip(levels, runs, strict=True)]


def _judged(level: Level, runs: Sequence[LoadResult], limits: Limits) -> dict[str, Any]:
    arrivals = level.pace if isinstance(level.pace, Arrivals) else None
    reason = why_not_held(runs, arrivals, limits)
    return summarise(level.pace, runs) | {"held": reason is None, "why_not_held": reason}
