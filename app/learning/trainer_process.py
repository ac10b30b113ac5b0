"""Start the trainer, and exchange lines of JSON with it."""

import asyncio
import contextlib
import os
import subprocess
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Self

from .. import PACKAGE
from ..engine.lifecycle.reaper import MARKER
from ..errors import DraftgateError
from ..training.environment import trainer_python
from ..training.trainer_process import variables
from ..utils.text import printable
from .messages import Job, Order, Report

_MODULE = f"{PACKAGE}.learning.trainer"
_KILLED = "The trainer was killed, perhaps for lack of memory. Lower --learn-buffer-bytes."


def write_new_head(job: Job) -> None:
    """The trainer is kept off the GPU here, whose memory vLLM is about to measure."""
    done = subprocess.run(
        [trainer_python(), "-m", _MODULE, "new-head"],
        input=f"{job.model_dump_json()}\n".encode(),
        stdout=subprocess.PIPE,
        env=_environ() | {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""},
    )
    if done.returncode:
        reports = map(Report.model_validate_json, done.stdout.splitlines())
        failure = next((report.failure for report in reports if report.failure), None)
        raise _failure(failure, done.returncode)


class TrainerProcess:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process

    @classmethod
    @contextlib.asynccontextmanager
    async def running(cls, job: Job, device: Mapping[str, str]) -> AsyncIterator[Self]:
        """`device` has the variables that choose its GPU."""
        process = await asyncio.create_subprocess_exec(
            await asyncio.to_thread(trainer_python),
            *("-m", _MODULE, "learn"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_environ() | dict(device) | {"RANK": "0", "WORLD_SIZE": "1"},
        )
        try:
            _tell_reaper(process.pid)
            trainer = cls(process)
            trainer.send(job)
            yield trainer
        finally:  # It has nothing to save, since only promoted weights are kept.
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    def send(self, message: Job | Order) -> None:
        assert self._process.stdin is not None
        if not self._process.stdin.is_closing():
            self._process.stdin.write(f"{message.model_dump_json()}\n".encode())

    async def next_report(self) -> Report:
        """It raises if the trainer has ended."""
        assert self._process.stdout is not None
        if not (line := await self._process.stdout.readline()).endswith(b"\n"):
            raise _failure(None, await self._process.wait())
        if (report := Report.model_validate_json(line)).failure:
            raise _failure(report.failure, 1)
        return report


def _tell_reaper(pid: int) -> None:
    """It then frees the process's shared memory, even if that has ended before the gateway."""
    Path(os.environ[MARKER], f"{pid}.pid").touch()


def _environ() -> dict[str, str]:
    """Its stderr is the gateway's log, which the notes of `speculators` would clutter."""
    return {"LOGURU_LEVEL": "ERROR"} | variables(os.environ)


def _failure(cause: str | None, status: int) -> DraftgateError:
    otherwise = f"The trainer ended with status {status}. The log above may have the cause."
    return DraftgateError(printable(cause or (_KILLED if status == -9 else otherwise)))
