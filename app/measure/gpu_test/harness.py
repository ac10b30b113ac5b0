"""Run stages within the time limit, and put their results and their processes in the report."""

import asyncio
import contextlib
import logging
import math
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...config import Deployment
from ...config.export import document_of
from ...errors import DraftgateError
from ..launch.launcher import Gateway, Launcher
from .report import GpuTestReport, ProcessRecord, StageResult

logger = logging.getLogger(__name__)

# The end of the time limit is kept for stopping the servers of a stage that ran out of time.
_STOP_SECONDS = 25


@dataclass(frozen=True)
class Harness:
    report: GpuTestReport
    logs: Path
    environ: Mapping[str, str] = field(repr=False)
    # This is for the whole run, and one stage may take half of it.
    time_limit: float
    started: float = field(default_factory=time.monotonic)

    async def run(self, name: str, stage: Callable[[], Awaitable[StageResult]]) -> None:
        """Run the stage if the report lists it. Its failure does not stop the next one."""
        if name not in self.report.stages:
            return
        logger.info("Stage %s.", name)
        started = time.monotonic()
        seconds = min(self.time_limit / 2, self.started + self.time_limit - _STOP_SECONDS - started)
        try:
            # With no time left, `wait_for` cancels the stage before it begins.
            result = await asyncio.wait_for(stage(), None if seconds == math.inf else seconds)
        except TimeoutError:
            cure = f"Run it alone with --only {name}, or raise --time-limit."
            result = StageResult("inconclusive", f"It ran out of time. {cure}")
        except DraftgateError as error:
            result = StageResult("fails", str(error))
        except Exception as error:  # A bug in the test itself must reach the report too.
            figures = {"traceback": traceback.format_exc().splitlines()}
            result = StageResult("fails", f"The test itself raised {error!r}.", figures)
        self.report.stages[name] = replace(result, seconds=round(time.monotonic() - started, 1))
        logger.info("%s", self.report.line(name))
        self.report.write()  # A GPU fault in the next stage may hang the whole machine.

    def add_process(self, name: str) -> ProcessRecord:
        while name in self.report.processes:
            name += "-again"
        return self.report.processes.setdefault(name, ProcessRecord(self.logs / f"{name}.log"))

    @contextlib.asynccontextmanager
    async def gateway(
        self, launcher: Launcher, name: str, deployment: Deployment, admin: bool = False
    ) -> AsyncIterator[Gateway]:
        process, started = self._add_server(name, deployment), time.monotonic()
        async with launcher.serving(deployment, process.log, admin=admin) as gateway:
            process.seconds_to_ready = round(time.monotonic() - started, 1)
            yield gateway

    @contextlib.asynccontextmanager
    async def stock_vllm(
        self, launcher: Launcher, deployment: Deployment, variables: Mapping[str, str]
    ) -> AsyncIterator[Gateway]:
        process, started = self._add_server("vllm-serve", deployment), time.monotonic()
        async with launcher.serving_vllm(deployment, process.log, variables) as server:
            process.seconds_to_ready = round(time.monotonic() - started, 1)
            yield server
            # `vllm serve` logs a misleading EngineDeadError on SIGTERM.
            process.log_bytes = process.log.stat().st_size

    def _add_server(self, name: str, deployment: Deployment) -> ProcessRecord:
        process = self.add_process(name)
        process.deployment = document_of(deployment)
        logger.info("Starting the server %s. Its log is %s.", process.log.stem, process.log)
        return process
