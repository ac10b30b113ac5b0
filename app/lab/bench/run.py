"""Warm a server up, then measure it at each concurrency."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from ..client.endpoint import Endpoint
from ..client.load import LoadSpec, run_load
from .results import LoadResult, summarise

WARM_UP_TOKENS = 16


async def bench(
    endpoint: Endpoint,
    load: LoadSpec,
    requests: Mapping[int, int],
    repeats: int,
    warm_up: int | None,
) -> list[dict[str, Any]]:
    """`requests` gives the number of requests for each concurrency."""
    warm_ups = {level: level if warm_up is None else warm_up for level in requests}
    # Last prompts first, so that the warm-up leaves the measured ones out of the prefix cache.
    short = dataclasses.replace(
        load,
        prompts=load.prompts[::-1],
        extras=load.extras[::-1],
        max_tokens=min(load.max_tokens, WARM_UP_TOKENS),
    )
    runs: dict[int, list[LoadResult]] = {level: [] for level in requests}
    total = sum(warm_ups.values()) + repeats * sum(requests.values())
    with tqdm(total=total, unit="request", desc="warm-up", leave=False, mininterval=0.5) as bar:
        for level, count in warm_ups.items():
            await run_load(endpoint, short, count, level, bar.update)
        # Each repeat visits every concurrency, so that a drifting machine treats them alike.
        for repeat in range(repeats):
            for level, count in requests.items():
                bar.set_description(f"run {repeat + 1} of {repeats}, concurrency {level}")
                runs[level].append(await run_load(endpoint, load, count, level, bar.update))
    return [summarise(level, runs[level]) for level in requests]
