"""Start a server as a child process, on loopback and behind a key, and stop it afterwards."""

import asyncio
import contextlib
import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Coroutine, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from secrets import randbits, token_hex
from typing import Any, TypeVar

import httpx

from ...config import Deployment
from ...config.export import as_yaml, document_of
from ...config.fallback import NO_FALLBACK_VARIABLE
from ...config.own_file import LIMITS, NEUTRAL
from ...errors import DraftgateError
from ...utils.files import write_text
from ...utils.text import printable
from ..client.endpoint import Endpoint
from ..client.stream import describe_error, describe_refusal

T = TypeVar("T")

_STOP_SECONDS = 45
# A child gets no option that begins like this, as it is reached on loopback with our own key.
_ACCESS_OPTIONS = ("uds", "ssl_", "enable_ssl_", "api_key")
# A child gets only these server settings. So it neither records nor learns, and its deployment
# file, which stays beside its log, exposes nothing to the network.
_INHERITED = {*NEUTRAL, *LIMITS}
# How `draftgate serve` begins its last message when it exits with an error.
_ERROR_PREFIX = "draftgate serve: "


class EngineFailed(DraftgateError):
    """A child server did not start, or stopped working. The message names its log."""


@dataclass(frozen=True)
class Gateway:
    """A child server that is running."""

    endpoint: Endpoint
    model: str
    admin_key: str
    log: Path

    async def speculation(self, pin: int | str | None = None) -> dict[str, Any]:
        """Return the admin route's state, after pinning K if `pin` is given."""
        url, headers = f"{self.endpoint.root}/admin/speculation", {"x-api-key": self.admin_key}
        method, body = ("GET", None) if pin is None else ("PUT", {"num_speculative_tokens": pin})
        try:
            async with self.endpoint.client() as client:
                response = await client.request(method, url, headers=headers, json=body)
        except httpx.HTTPError as error:
            raise self.failed(f"The admin route failed: {describe_error(error)}.") from error
        if response.is_error:
            raise self.failed(f"The admin route failed: {describe_refusal(response)}.")
        return dict(response.json())

    async def is_ready(self) -> bool:
        return await _answers(self.endpoint, "/ready")

    def failed(self, symptom: str) -> EngineFailed:
        return _failure(self.log, symptom)


@dataclass(frozen=True)
class Launcher:
    # The engine options that hold a secret, and so must not be written to a file.
    secrets: Mapping[str, object] = field(repr=False)
    environ: Mapping[str, str] = field(repr=False)
    start_timeout: float
    timeout: float

    @contextlib.asynccontextmanager
    async def serving(
        self, deployment: Deployment, log: Path, admin: bool
    ) -> AsyncIterator[Gateway]:
        """Run `draftgate serve`. `admin` opens the admin route, which can move even a fixed K."""
        key, admin_key, port = token_hex(16), token_hex(16), free_port()
        variables = {"DRAFTGATE_API_KEY": key, NO_FALLBACK_VARIABLE: "1"}
        if admin:
            variables["DRAFTGATE_ADMIN_KEY"] = admin_key
        process = self._start(deployment, log, port, variables)
        try:
            endpoint = await self._when_ready(process, log, port, key, "/ready")
            yield Gateway(endpoint, await endpoint.find_model(None), admin_key, log)
        finally:
            _stop(process, log)

    @contextlib.asynccontextmanager
    async def serving_vllm(
        self, deployment: Deployment, log: Path, variables: Mapping[str, str]
    ) -> AsyncIterator[Gateway]:
        """Run `vllm serve` with the same target, engine options and drafter. K must be fixed."""
        key, port = token_hex(16), free_port()
        drafter = {"speculative_config": deployment.drafter.speculative_config()}
        arguments = ["draftgate.measure.launch.stock_vllm", "serve", str(deployment.model)]
        for name, value in (deployment.engine | drafter).items():
            if value is not None and not name.startswith(_ACCESS_OPTIONS):
                arguments += _flag(name, value)
        process = self._spawn(arguments, log, port, {**variables, "VLLM_API_KEY": key})
        try:
            endpoint = await self._when_ready(process, log, port, key, "/health")
            yield Gateway(endpoint, await endpoint.find_model(None), "", log)
        finally:
            _stop(process, log, group=True)  # `vllm serve` has no reaper to end its engine.

    def _start(
        self, deployment: Deployment, log: Path, port: int, variables: dict[str, str]
    ) -> subprocess.Popen[bytes]:
        document = document_of(deployment)
        config = log.with_suffix(".yaml")
        engine = {k: v for k, v in document["engine"].items() if not k.startswith(_ACCESS_OPTIONS)}
        server = {k: v for k, v in document["server"].items() if k in _INHERITED}
        write_text(config, as_yaml(document | {"engine": engine, "server": server}))
        return self._spawn(
            ["draftgate.cli.child", "serve", f"--config={config}"], log, port, variables
        )

    def _spawn(
        self, arguments: list[str], log: Path, port: int, variables: dict[str, str]
    ) -> subprocess.Popen[bytes]:
        # Without -P, a `drafters` folder in the working directory would shadow ours.
        command = [sys.executable, "-P", "-m", *arguments, "--host=127.0.0.1", f"--port={port}"]
        # With one seed, every start draws nearly the same samples. A deployment whose draw is
        # unlucky would then fail the sampled checks far more often than their nominal rate.
        command.append(f"--seed={randbits(31)}")
        environ = {k: v for k, v in self.environ.items() if not k.startswith("DRAFTGATE_")}
        secret_flags = []
        for name, value in self.secrets.items():
            if name == "hf_token":
                environ["HF_TOKEN"] = str(value)
            elif name != "api_key":
                secret_flags.append(f"--{name}={_as_argument(value)}")
        with log.open("wb") as output:
            # Every process of the engine inherits this lock with its stderr. See `_stop`.
            with contextlib.suppress(OSError):
                fcntl.flock(output, fcntl.LOCK_SH | fcntl.LOCK_NB)
            process = subprocess.Popen(
                command,
                env=environ | variables,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                bufsize=0,
            )
        assert process.stdin is not None
        # Secrets go through the pipe, because every user of the machine can read a command line.
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(secret_flags).encode() + b"\n")
        return process

    async def _when_ready(
        self, process: subprocess.Popen[bytes], log: Path, port: int, key: str, probe: str
    ) -> Endpoint:
        endpoint = Endpoint(f"http://127.0.0.1:{port}", key, self.timeout, direct=True)
        deadline = time.monotonic() + self.start_timeout
        while process.poll() is None:
            if await _answers(endpoint, probe):
                return endpoint
            if time.monotonic() > deadline:
                raise _failure(log, "The engine was not ready within --start-timeout. Raise it.")
            await asyncio.sleep(0.25)
        raise _failure(log, f"The engine exited with status {process.returncode} while starting.")


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but SIGTERM cancels `work` as Ctrl-C does, so its engine is stopped."""

    def interrupt(*_: object) -> None:
        handler = signal.getsignal(signal.SIGINT)  # In a background job it is SIG_IGN.
        (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, None)

    previous = signal.signal(signal.SIGTERM, interrupt)
    try:
        return asyncio.run(work)
    finally:
        signal.signal(signal.SIGTERM, previous)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


async def _answers(endpoint: Endpoint, probe: str) -> bool:
    try:
        async with endpoint.client() as client:
            return (await client.get(endpoint.root + probe, timeout=5)).is_success
    except httpx.TransportError:
        return False


def _flag(name: str, value: object) -> list[str]:
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    values = value if isinstance(value, list) else [value]
    return [f"--{name}", *map(_as_argument, values)]


def _as_argument(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _failure(log: Path, symptom: str) -> EngineFailed:
    """The server's own last error, if its log has one, says more than the symptom does."""
    _, found, cause = log.read_text(errors="replace").rpartition(_ERROR_PREFIX)
    return EngineFailed(printable(f"{cause.strip()[:600] if found else symptom} Its log is {log}."))


def terminate(process: subprocess.Popen[bytes], grace_seconds: float, group: bool) -> None:
    """Send SIGTERM, and SIGKILL after `grace_seconds`. `group` kills its children too."""
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(grace_seconds)
    process.kill()
    if group:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _stop(process: subprocess.Popen[bytes], log: Path, group: bool = False) -> None:
    """Return once every process of the engine is gone, as the next engine needs their memory.

    The lock on the log is free only then. Waiting for the gateway's children would not do, because
    after a crash they are orphans. This is synchronous, so that no cancellation can cut it short.
    """
    assert process.stdin is not None
    with process.stdin:
        terminate(process, _STOP_SECONDS, group)
    deadline = time.monotonic() + _STOP_SECONDS
    with contextlib.suppress(OSError), log.open("ab") as file:
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.05)
