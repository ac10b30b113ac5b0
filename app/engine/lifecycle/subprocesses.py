"""The engine's processes: none outlives the gateway, and each says why it failed.

In vLLM 0.32 to 0.36, Ctrl-C ends them under running streams, and a crash's cause stays in the
process that crashed. So each runs `_init_child` as it is spawned. A `vllm.general_plugins` entry
point would not do: it runs only after vLLM's slow imports, and VLLM_PLUGINS can turn it off.
"""

import contextlib
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from multiprocessing import resource_tracker, spawn
from pathlib import Path

from ...errors import DraftgateError
from ...utils import log_queue
from . import reaper
from .crash_redaction import CRASH_LOGGERS, withhold_callers_text
from .startup_errors import cause_of, hint_for

_preparation_data = spawn.get_preparation_data
_CAUSE = "cause"
# How the message begins with which vLLM logs a fatal exception.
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
        os.environ["SPT_NOENV"] = "1"  # Otherwise a process title overwrites the marker.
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
    """Silence its warnings, or one about leaked memory would follow the gateway's last line."""
    sys.warnoptions.append("ignore")  # The tracker inherits this interpreter's options.
    try:
        resource_tracker.ensure_running()
    finally:
        sys.warnoptions.pop()


def _with_child_init(name: str) -> dict[str, object]:
    """A child unpickles this data before anything else, and so calls `_init_child`."""
    return _preparation_data(name) | {"draftgate": _ChildInit()}


class _ChildInit:
    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return _init_child, ()


def _init_child() -> None:
    # Ctrl-C goes to the whole process group, so the child leaves it. It stays in the session,
    # because Linux would otherwise make it compete with the gateway as a separate job.
    with contextlib.suppress(OSError):
        os.setpgid(0, 0)
    try:
        Path(os.environ[reaper.MARKER], f"{os.getpid()}.pid").touch()
    except (KeyError, FileNotFoundError):  # The gateway ended while this process was starting.
        os._exit(1)
    spawn.get_preparation_data = _with_child_init
    log_queue.install()  # Otherwise a log that nobody reads would stall the engine.
    withhold_callers_text()  # This filter must run first, because the cause is logged too.
    for name in CRASH_LOGGERS:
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
