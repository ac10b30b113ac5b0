"""Run the stages in order. One that fails does not stop the next."""

import logging
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...errors import DraftgateError
from ..verify.cases import VerifyOptions
from ..workloads import Prompt
from .kernels import Kernels
from .outputs import Outputs
from .race import RaceSettings, race
from .report import GpuTestReport, StageResult
from .servers import DeploymentUnderTest, StageServers

logger = logging.getLogger(__name__)

Stage = Callable[[], Awaitable[StageResult]]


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


async def find_device(report: GpuTestReport, logs: Path, environ: Mapping[str, str]) -> None:
    await _run(report, {"device": Kernels(report, logs, environ).device})


async def try_kernels(report: GpuTestReport, logs: Path, environ: Mapping[str, str]) -> None:
    kernels = Kernels(report, logs, environ)
    await _run(
        report, {"kernels": kernels.parity, "graph": kernels.graph, "timing": kernels.timing}
    )


async def try_servers(
    report: GpuTestReport,
    logs: Path,
    under_test: DeploymentUnderTest,
    prompts: Sequence[Prompt],
    settings: StageSettings,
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
        await _run(report, stages)
    finally:
        await servers.close()


async def _run(report: GpuTestReport, stages: Mapping[str, Stage]) -> None:
    for name, stage in stages.items():
        if name not in report.stages:
            continue
        logger.info("Stage %s.", name)
        started = time.monotonic()
        try:
            result = await stage()
        except DraftgateError as error:
            result = StageResult("fails", str(error))
        except Exception as error:  # A bug in the test itself must reach the report too.
            figures = {"traceback": traceback.format_exc().splitlines()}
            result = StageResult("fails", f"The test itself raised {error!r}.", figures)
        report.stages[name] = replace(result, seconds=round(time.monotonic() - started, 1))
        logger.info("%s", report.line(name))
        report.write()  # After each stage, since a GPU fault may hang the whole machine.
