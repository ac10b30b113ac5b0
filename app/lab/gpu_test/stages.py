"""Run the stages in order. One that fails does not stop the next."""

import logging
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...errors import DraftgateError
from ..verify.cases import Options
from ..workloads import Prompt
from .kernels import Kernels
from .outputs import Outputs
from .race import Course, race
from .report import Report, Result
from .servers import Servers, Subject

logger = logging.getLogger(__name__)

Stage = Callable[[], Awaitable[Result]]


@dataclass(frozen=True)
class Size:
    options: Options
    course: Course


ON_GPU = Size(Options(), Course(concurrencies=(1, 16), turns=16, max_tokens=128))
ON_CPU = Size(Options(requests=4, max_tokens=32), Course((1,), turns=6, max_tokens=32))


async def find_device(report: Report, logs: Path, environ: Mapping[str, str]) -> None:
    await _run(report, {"device": Kernels(report, logs, environ).device})


async def try_kernels(report: Report, logs: Path, environ: Mapping[str, str]) -> None:
    kernels = Kernels(report, logs, environ)
    await _run(
        report, {"kernels": kernels.parity, "graph": kernels.graph, "timing": kernels.timing}
    )


async def try_servers(
    report: Report, logs: Path, subject: Subject, prompts: Sequence[Prompt], size: Size
) -> None:
    servers = Servers(subject, report, logs)
    outputs = Outputs(servers, prompts, size.options)
    # `auto` is first: a policy that has learnt nothing tries several values of K.
    stages: dict[str, Stage] = {
        "auto": outputs.auto,
        "lookup": outputs.lookup,
        "fixed-k": outputs.fixed_k,
        "race": lambda: race(servers, prompts, size.course),
    }
    try:
        await _run(report, stages)
    finally:
        await servers.close()


async def _run(report: Report, stages: Mapping[str, Stage]) -> None:
    for name, stage in stages.items():
        if name not in report.stages:
            continue
        logger.info("Stage %s.", name)
        started = time.monotonic()
        try:
            result = await stage()
        except DraftgateError as error:
            result = Result("fails", str(error))
        except Exception as error:  # A fault of our own belongs in the report most of all.
            figures = {"traceback": traceback.format_exc().splitlines()}
            result = Result("fails", f"The test itself raised {error!r}.", figures)
        report.stages[name] = replace(result, seconds=round(time.monotonic() - started, 1))
        logger.info("%s", report.line(name))
        report.write()  # Now, since a GPU's fault may take the whole machine with it.
