"""Run the trainer, under `torchrun` if there are several processes."""

import asyncio
import contextlib
import logging
import subprocess
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .. import PACKAGE
from ..errors import DraftgateError, UsageError
from ..measure.launch.launcher import terminate
from ..utils import hardware
from ..utils.files import write_text
from ..utils.text import printable
from .folder import TrainingFolder
from .trainer.job import ERROR_PREFIX, ESTIMATE, JOB, Estimate, Job

logger = logging.getLogger(__name__)

# A trainer that is asked to stop has this long to finish its step and save.
_STOP_SECONDS = 300
_TORCHRUN = ["torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


@dataclass(frozen=True)
class Trainer:
    python: Path
    environ: Mapping[str, str] = field(repr=False)
    folder: TrainingFolder

    async def estimate(self, job: Job) -> Estimate:
        await self._run("estimate", job, 1, lambda: None)
        return Estimate.model_validate_json((job.work / ESTIMATE).read_bytes())

    async def train(self, job: Job, processes: int, on_tick: Callable[[], None]) -> None:
        await self._run("train", job, processes, on_tick)

    async def _run(self, task: str, job: Job, processes: int, on_tick: Callable[[], None]) -> None:
        log = self.folder.next_log(task)
        process = self._start(task, job, processes, log)
        try:
            while process.poll() is None:
                await asyncio.sleep(0.5)
                on_tick()
        finally:
            _stop(process, saves=task == "train")
            on_tick()
        if process.returncode:
            raise _failure(log, process.returncode)

    def _start(self, task: str, job: Job, processes: int, log: Path) -> subprocess.Popen[bytes]:
        write_text(job.work / JOB, job.model_dump_json())
        torchrun = [*_TORCHRUN, "--local-addr=127.0.0.1", f"--nproc-per-node={processes}", "-m"]
        command = [str(self.python), "-m", *(torchrun if processes > 1 else ())]
        with log.open("wb") as output:
            return subprocess.Popen(
                [*command, f"{PACKAGE}.training.trainer", task, str(job.work / JOB)],
                env=variables(self.environ, processes),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )


def variables(environ: Mapping[str, str], processes: int = 1) -> dict[str, str]:
    """The environment of a trainer's process."""
    threads = {"OMP_NUM_THREADS": str(max(1, hardware.cores() // processes))}
    own = {
        # On a GPU, speculators would compile its models again for each length of batch.
        "TORCHDYNAMO_DISABLE": "1",
        "PYTHONSAFEPATH": "1",  # Otherwise a local `drafters` folder would shadow ours.
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    return threads | dict(environ) | own


def _stop(process: subprocess.Popen[bytes], saves: bool) -> None:
    assert process.stdin is not None
    process.stdin.close()
    if process.poll() is None:
        if saves:
            logger.info("Waiting for the trainer to save.")
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
        terminate(process, 1, group=True)


def _failure(log: Path, status: int) -> DraftgateError:
    _, found, rest = log.read_text(errors="replace").partition(f"\n{ERROR_PREFIX}")
    cause = rest.partition("\n")[0]
    if not found:
        cause = f"The trainer ended with status {status}."
        if status == -9:
            cause = (
                "The trainer was killed, perhaps for lack of memory. Free some, and run it again."
            )
    kind = UsageError if status == UsageError.exit_code else DraftgateError
    return kind(printable(f"{cause} Its log is {log}."))
