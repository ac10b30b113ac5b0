"""Run the stages in order. One that fails does not stop the next."""

import asyncio
import logging
import math
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...errors import DraftgateError
from ...workloads import Prompt
from ..verify.cases import VerifyOptions
from .kernels import Kernels
from .outputs import Outputs
from .race import RaceSettings, race
from .report import GpuTestReport, StageResult
from .servers import DeploymentUnderTest, StageServers

logger = logging.getLogger(__name__)

Stage = Callable[[], Awaitable[StageResult]]

# For the servers of a stage that has run out of time to stop.
_STOP_SECONDS = 25


@dataclass(frozen=True)
class TimeLimit:
    """For a whole run. One stage may take half of it."""

    seconds: float = math.inf
    started: float = field(default_factory=time.monotonic)

    @property
    def stage_seconds(self) -> float:
        return self.seconds / 2

    def for_next_stage(self) -> float:
        left = self.started + self.seconds - _STOP_SECONDS - time.monotonic()
        return min(self.stage_seconds, left)


@dataclass(frozen=True)
class StageSettings:
    options: VerifyOptions
    race: RaceSettings


ON_GPU = StageSettings(
    VerifyOptions(), RaceSettings(concurrencies=(1, 16), turns=16, max_tokens=128)
)
ON_CPU = StageSettings(
    VerifyOptions(requests=4, max_tokens=32), RaceSettings((1,), turns=6, max_tokens=32)
)


async def find_device(
    report: GpuTestReport, logs: Path, environ: Mapping[str, str], limit: TimeLimit
) -> None:
    await run_stage(report, "device", Kernels(report, logs, environ).device, limit)


async def try_kernels(
    report: GpuTestReport, logs: Path, environ: Mapping[str, str], limit: TimeLimit
) -> None:
    kernels = Kernels(report, logs, environ)
    stages = {"kernels": kernels.parity, "graph": kernels.graph, "timing": kernels.timing}
    for name, stage in stages.items():
        await run_stage(report, name, stage, limit)


async def try_servers(
    report: GpuTestReport,
    logs: Path,
    under_test: DeploymentUnderTest,
    prompts: Sequence[Prompt],
    settings: StageSettings,
    limit: TimeLimit,
) -> None:
    servers = StageServers(under_test, report, logs)
    outputs = Outputs(servers, prompts, settings.options)
    # `auto` is first: a policy that has learnt nothing tries several values of K.
    stages: dict[str, Stage] = {
        "auto": outputs.auto,
        "lookup": outputs.lookup,
        "fixed-k": outputs.fixed_k,
        "race": lambda: race(servers, prompts, settings.race),
    }
    try:
        for name, stage in stages.items():
            await run_stage(report, name, stage, limit)
    finally:
        await servers.close()


async def run_stage(report: GpuTestReport, name: str, stage: Stage, limit: TimeLimit) -> None:
    """Nothing runs if the report does not list that stage."""
    if name not in report.stages:
        return
    logger.info("Stage %s.", name)
    started, seconds = time.monotonic(), limit.for_next_stage()
    late = StageResult(
        "inconclusive",
        f"It ran out of time. Run it alone with --only {name}, or raise --time-limit.",
    )
    try:
        timeout = None if seconds == math.inf else seconds
        result = await asyncio.wait_for(stage(), timeout) if seconds > 0 else late
    except TimeoutError:
        result = late
    except DraftgateError as error:
        result = StageResult("fails", str(error))
    except Exception as error:  # A bug in the test itself must reach the report too.
        figures = {"traceback": traceback.format_exc().splitlines()}
        result = StageResult("fails", f"The test itself raised {error!r}.", figures)
    report.stages[name] = replace(result, seconds=round(time.monotonic() - started, 1))
    logger.info("%s", report.line(name))
    report.write()  # After each stage, since a GPU fault may hang the whole machine.
