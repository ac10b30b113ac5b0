"""The engine's processes: none outlives the gateway, and each says why it failed."""

import contextlib
import logging
import os
import subprocess
import sys
import tempfile
from multiprocessing import resource_tracker, spawn
from pathlib import Path
from typing import Any

from ...errors import DraftgateError
from ...utils import log_queue
from . import reaper
from .startup_errors import cause_of, hint_for

_preparation_data = spawn.get_preparation_data
_CAUSE = "cause"
# How vLLM logs the exception that ends an engine core or a worker.
_LOGGERS = ("vllm.v1.engine.core", "vllm.v1.executor.multiproc_executor")
_FATAL = ("EngineCore failed", "EngineCore encountered", "WorkerProc failed", "WorkerProc hit")


class EngineProcesses:
    """Covers every process that is started between its making and `close`."""

    def __init__(self) -> None:
        try:
            self._folder = Path(tempfile.mkdtemp(prefix="draftgate-"))
        except OSError as error:
            raise DraftgateError(
                f"Cannot make a temporary folder: {error.strerror}. Set TMPDIR to a writable one."
            ) from error
        # Before the mark is set: Python's tracker frees shared memory after the others are gone.
        _start_tracker()
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", reaper.__file__, self._folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        os.environ[reaper.MARK] = str(self._folder)
        os.environ["SPT_NOENV"] = "1"  # Else a process title overwrites the mark.
        # A fork would not show the mark, and would copy the running HTTP server.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
        spawn.get_preparation_data = _with_adoption

    def cause(self) -> str | None:
        """The first fatal error in any of them."""
        try:
            return (self._folder / _CAUSE).read_text(errors="replace")
        except OSError:
            return None

    def close(self) -> None:
        """Kill those that are left, and free their shared memory."""
        assert self._reaper.stdin is not None
        self._reaper.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._reaper.wait(10)
        os.environ.pop(reaper.MARK, None)
        spawn.get_preparation_data = _preparation_data


def _start_tracker() -> None:
    """Quietly, or its warning that it freed something would follow the gateway's last line."""
    sys.warnoptions.append("ignore")  # It takes this interpreter's options.
    try:
        resource_tracker.ensure_running()
    finally:
        sys.warnoptions.pop()


def _with_adoption(name: str) -> dict[str, Any]:
    """vLLM has no hook at a process's start, but this is the first thing that one unpickles."""
    return _preparation_data(name) | {"draftgate": _Adoption()}


class _Adoption:
    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt, ()


def _adopt() -> None:
    # Ctrl-C goes to the whole process group, and would end the engine under the running streams.
    # Not a new session: Linux would then schedule the engine against the gateway, not with it.
    with contextlib.suppress(OSError):
        os.setpgid(0, 0)
    try:
        Path(os.environ[reaper.MARK], f"{os.getpid()}.pid").touch()
    except (KeyError, FileNotFoundError):  # The gateway ended while this process was starting.
        os._exit(1)
    spawn.get_preparation_data = _with_adoption
    log_queue.install()  # Else its next log line would stall the engine.
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_note_cause)


def _note_cause(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    if error is None or not str(record.msg).startswith(_FATAL):
        return True
    cause = cause_of(error)
    path = Path(os.environ[reaper.MARK], _CAUSE)
    with contextlib.suppress(OSError), path.open("x", errors="replace") as file:
        file.write(cause)
    if str(record.msg).startswith("EngineCore failed") and hint_for(cause):
        raise SystemExit(1)  # The gateway names the cause and the cure. No traceback is needed.
    return True
