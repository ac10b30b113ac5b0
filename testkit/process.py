"""A server as a child process, on a free loopback port. The tests start theirs this way too."""

import contextlib
import os
import signal
import ssl
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from app.errors import DraftgateError
from app.measure.launch.launcher import free_port

START_SECONDS = 600


@dataclass(frozen=True)
class ServerProcess:
    url: str
    process: subprocess.Popen[bytes]
    log: Path
    tls: ssl.SSLContext | None = None

    def wait_for(self, probe: str) -> None:
        deadline = time.monotonic() + START_SECONDS
        # Plain HTTP needs no certificates, and loading them is slow.
        with httpx.Client(trust_env=False, verify=self.tls or False) as client:
            while self.process.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(httpx.TransportError):
                    # `vllm serve` has no /ready, and answers nothing until it is.
                    if client.get(self.url + probe).status_code in (200, 404):
                        return
                time.sleep(0.5)
        lines = self.log.read_text(errors="replace").splitlines(keepends=True)
        ending = "".join(line for line in lines if probe not in line)[-4000:]
        raise DraftgateError(f"The server did not start. {self.log} ends:\n{ending}")

    def resident_bytes(self) -> int:
        front_end = psutil.Process(self.process.pid)
        return sum(one.memory_info().rss for one in [front_end, *front_end.children(True)])

    def front_end_seconds(self) -> float:
        """Processor time of the process that speaks HTTP."""
        times = psutil.Process(self.process.pid).cpu_times()
        return times.user + times.system

    def engine_core(self) -> psutil.Process:
        children = psutil.Process(self.process.pid).children(recursive=True)
        return next(child for child in children if "EngineCore" in " ".join(child.cmdline()))


def leftovers(processes: Sequence[psutil.Process]) -> list[str]:
    """Those that still run, and the shared memory that is named after any of them."""
    found: list[str] = []
    for process in processes:
        found += map(str, Path("/dev/shm").glob(f"*_{process.pid}_*"))
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process.name())
    return found


@contextlib.contextmanager
def running(
    command: Sequence[str | Path],
    log: Path,
    environ: Mapping[str, str],
    cwd: Path | None = None,
) -> Iterator[ServerProcess]:
    """`started`, from when it is ready."""
    with started(command, log, environ, cwd) as server:
        server.wait_for("/ready")
        yield server


@contextlib.contextmanager
def started(
    command: Sequence[str | Path],
    log: Path,
    environ: Mapping[str, str],
    cwd: Path | None = None,
    tls: ssl.SSLContext | None = None,
    port: int | None = None,
) -> Iterator[ServerProcess]:
    """Run `command`, with `{port}` in it filled in, to the block's end."""
    port = port or free_port()
    with log.open("wb") as output:
        process = subprocess.Popen(
            [str(word).replace("{port}", str(port)) for word in command],
            env={**environ, "VLLM_NO_USAGE_STATS": "1"},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield ServerProcess(f"{'https' if tls else 'http'}://127.0.0.1:{port}", process, log, tls)
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
