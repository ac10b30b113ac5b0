"""A server as a child process, on a free loopback port. The tests start theirs this way too."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from app.errors import DraftgateError

START_SECONDS = 600


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen[bytes]
    log: Path

    def resident_bytes(self) -> int:
        front_end = psutil.Process(self.process.pid)
        return sum(one.memory_info().rss for one in [front_end, *front_end.children(True)])

    def front_end_seconds(self) -> float:
        """Processor time of the process that speaks HTTP."""
        times = psutil.Process(self.process.pid).cpu_times()
        return times.user + times.system


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextlib.contextmanager
def running(
    command: Sequence[str | Path],
    log: Path,
    environ: Mapping[str, str],
    cwd: Path | None = None,
) -> Iterator[Server]:
    """Run `command`, with `{port}` in it filled in, from when it is healthy to the block's end."""
    port = str(free_port())
    with log.open("wb") as output:
        process = subprocess.Popen(
            [str(word).replace("{port}", port) for word in command],
            env={**environ, "VLLM_NO_USAGE_STATS": "1"},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    server = Server(f"http://127.0.0.1:{port}", process, log)
    try:
        _wait_until_healthy(server)
        yield server
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _wait_until_healthy(server: Server) -> None:
    deadline = time.monotonic() + START_SECONDS
    with httpx.Client(trust_env=False) as client:
        while server.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                # `vllm serve` has no /ready, and answers nothing until it is.
                if client.get(f"{server.url}/ready").status_code in (200, 404):
                    return
            time.sleep(0.5)
    ending = server.log.read_text(errors="replace")[-4000:]
    raise DraftgateError(f"The server did not start. {server.log} ends:\n{ending}")
