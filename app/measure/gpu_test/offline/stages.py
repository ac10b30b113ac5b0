"""Run the offline stages within their time limit."""

import asyncio
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from ...launch.launcher import Launcher
from ..report import GpuTestReport, StageResult
from ..servers import Servers
from ..stages import TimeLimit, run_stage
from .methods import Methods
from .race import MIN_GPU_BYTES, race
from .tiny_models import PAIRS, write_checkpoints

# Without the last, vLLM looks for its address on a route to the internet.
VARIABLES = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
_REQUEST_TIMEOUT = 120


async def try_servers(
    report: GpuTestReport,
    logs: Path,
    environ: Mapping[str, str],
    limit: TimeLimit,
    turns: int,
) -> None:
    launcher = Launcher({}, {**VARIABLES, **environ}, limit.stage_seconds, _REQUEST_TIMEOUT)
    servers, folder = Servers(launcher, report, logs), logs / "checkpoints"
    methods = Methods(servers, write_checkpoints(folder), report.has_gpu)
    # Most of a stage is its servers' start, which keeps about one core busy.
    slots = asyncio.Semaphore(len(os.sched_getaffinity(0)))

    async def check(method: str) -> None:
        async with slots:
            await run_stage(report, method, partial(methods.check, method), limit)

    try:
        await asyncio.gather(*map(check, PAIRS))
    finally:
        await methods.close()

    async def race_if_it_fits() -> StageResult:
        if not report.has_gpu or report.device["gpus"][0]["memory_bytes"] < MIN_GPU_BYTES:
            cause = f"it needs a GPU with {MIN_GPU_BYTES >> 30} GiB"
            return StageResult("skipped", f"It did not run, because {cause}.")
        return await race(servers, folder, turns)

    await run_stage(report, "race", race_if_it_fits, limit)
