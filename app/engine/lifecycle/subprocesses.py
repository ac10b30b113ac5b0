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
from .crash_redaction import withhold_callers_text
from .startup_errors import cause_of, hint_for

_preparation_data = spawn.get_preparation_data
_CAUSE = "cause"
# How vLLM logs the exception that ends an engine core or a worker.
_LOGGERS = ("vllm.v1.engine.core", "vllm.v1.executor.multiproc_executor")
_FATAL = ("EngineCore failed", "EngineCore encountered", "WorkerProc failed", "WorkerProc hit")


class EngineProcesses:
    """Tracks every process that is started between `__init__` and `close`."""

    def __init__(self) -> None:
        try:
            self._folder = Path(tempfile.mkdtemp(prefix="draftgate-"))
        except OSError as error:
            raise DraftgateError(
                f"Cannot make a temporary folder: {error.strerror}. Set TMPDIR to a writable one."
            ) from error
        # Python's resource tracker must not have the marker: it frees shared memory last.
        _start_tracker()
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", reaper.__file__, self._folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        os.environ[reaper.MARKER] = str(self._folder)
        os.environ["SPT_NOENV"] = "1"  # Else a process title overwrites the marker variable.
        # A fork would not show the marker in /proc, and would copy the running HTTP server.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
        spawn.get_preparation_data = _with_child_init

    def cause(self) -> str | None:
        """The first fatal error in any engine process."""
        try:
            return (self._folder / _CAUSE).read_text(errors="replace")
        except OSError:
            return None

    def close(self) -> None:
        """Kill the processes that are left, and free their shared memory."""
        assert self._reaper.stdin is not None
        self._reaper.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._reaper.wait(10)
        os.environ.pop(reaper.MARKER, None)
        spawn.get_preparation_data = _preparation_data


def _start_tracker() -> None:
    """Without warnings, or one about freed memory would follow the gateway's last line."""
    sys.warnoptions.append("ignore")  # The tracker inherits this interpreter's options.
    try:
        resource_tracker.ensure_running()
    finally:
        sys.warnoptions.pop()


def _with_child_init(name: str) -> dict[str, Any]:
    """A child unpickles this first. vLLM's plug-ins load only after its slow imports."""
    return _preparation_data(name) | {"draftgate": _ChildInit()}


class _ChildInit:
    def __reduce__(self) -> tuple[Any, ...]:
        return _init_child, ()


def _init_child() -> None:
    # Ctrl-C goes to the whole process group, and would end the engine under the running streams.
    # Not a new session: Linux would then schedule the engine against the gateway, not with it.
    with contextlib.suppress(OSError):
        os.setpgid(0, 0)
    try:
        Path(os.environ[reaper.MARKER], f"{os.getpid()}.pid").touch()
    except (KeyError, FileNotFoundError):  # The gateway ended while this process was starting.
        os._exit(1)
    spawn.get_preparation_data = _with_child_init
    log_queue.install()  # Else a log that nobody reads would stall the engine.
    withhold_callers_text()  # First, because the cause is logged too.
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_record_cause)


def _record_cause(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    if error is None or not str(record.msg).startswith(_FATAL):
        return True
    cause = cause_of(error)
    path = Path(os.environ[reaper.MARKER], _CAUSE)
    with contextlib.suppress(OSError), path.open("x", errors="replace") as file:
        file.write(cause)
    if str(record.msg).startswith("EngineCore failed") and hint_for(cause):
        raise SystemExit(1)  # The gateway names the cause and a hint. No traceback is needed.
    return True
