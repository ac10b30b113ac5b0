"""Start a server of our own, on loopback and behind a key, and see it gone afterwards."""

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
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from secrets import token_hex
from typing import Any

import httpx

from ...config.deployment import Drafter
from ...config.export import Document, as_yaml
from ...errors import DraftgateError
from ...utils.files import write_text
from ...utils.text import printable
from ..client.endpoint import Endpoint
from ..client.stream import describe_error, describe_refusal

_STOP_SECONDS = 45
# How the operator's clients reach the gateway. Ours is reached in another way.
_ACCESS = ("uds", "ssl_", "enable_ssl_", "api_key")
_LAST_WORDS = "draftgate serve: "


class EngineFailed(DraftgateError):
    pass


@dataclass(frozen=True)
class Gateway:
    endpoint: Endpoint
    model: str
    admin_key: str
    log: Path

    async def speculation(self, pin: int | str | None = None) -> dict[str, Any]:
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
    # Engine options that no file may hold.
    secrets: Mapping[str, Any] = field(repr=False)
    environ: Mapping[str, str] = field(repr=False)
    start_timeout: float
    timeout: float

    @contextlib.asynccontextmanager
    async def serving(self, document: Document, log: Path, admin: bool) -> AsyncIterator[Gateway]:
        """With `admin`, even a fixed K runs on the scheduler that can move it."""
        key, admin_key, port = token_hex(16), token_hex(16), free_port()
        variables = {"DRAFTGATE_API_KEY": key, "DRAFTGATE_ADMIN_KEY": admin_key if admin else ""}
        process = self._start(document, log, port, variables)
        try:
            endpoint = Endpoint(f"http://127.0.0.1:{port}", key, self.timeout, direct=True)
            await self._until_ready(endpoint, "/ready", process, log)
            yield Gateway(endpoint, await endpoint.find_model(None), admin_key, log)
        finally:
            _stop(process, log)

    @contextlib.asynccontextmanager
    async def serving_vllm(
        self, document: Document, log: Path, variables: Mapping[str, str]
    ) -> AsyncIterator[Gateway]:
        """`vllm serve` with the same model, engine options and drafter. K must be a number."""
        key, port = token_hex(16), free_port()
        drafter = Drafter.model_validate(document["drafter"]).speculative_config()
        arguments = ["draftgate.lab.gpu_test.stock_vllm", "serve", document["model"]]
        for name, value in (document["engine"] | {"speculative_config": drafter}).items():
            if value is not None and not name.startswith(_ACCESS):
                arguments += _flag(name, value)
        process = self._spawn(arguments, log, port, {**variables, "VLLM_API_KEY": key})
        try:
            endpoint = Endpoint(f"http://127.0.0.1:{port}", key, self.timeout, direct=True)
            await self._until_ready(endpoint, "/health", process, log)
            yield Gateway(endpoint, await endpoint.find_model(None), "", log)
        finally:
            _stop(process, log, group=True)

    def _start(
        self, document: Document, log: Path, port: int, variables: dict[str, str]
    ) -> subprocess.Popen[bytes]:
        config = log.with_suffix(".yaml")
        reachable = {
            section: {k: v for k, v in document[section].items() if not k.startswith(_ACCESS)}
            for section in ("engine", "server")
        }
        write_text(config, as_yaml(document | reachable))
        return self._spawn(
            ["draftgate.cli.child", "serve", f"--config={config}"], log, port, variables
        )

    def _spawn(
        self, arguments: list[str], log: Path, port: int, variables: dict[str, str]
    ) -> subprocess.Popen[bytes]:
        # -P, or a `drafters` folder where the operator stands would be taken for ours.
        command = [sys.executable, "-P", "-m", *arguments, "--host=127.0.0.1", f"--port={port}"]
        environ = {k: v for k, v in self.environ.items() if not k.startswith("DRAFTGATE_")}
        secret_flags = []
        for name, value in self.secrets.items():
            if name == "hf_token":
                environ["HF_TOKEN"] = str(value)
            elif name != "api_key":
                secret_flags.append(
                    f"--{name}={value if isinstance(value, str) else json.dumps(value)}"
                )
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
        # Not on the command line, which every user of the machine can read.
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(secret_flags).encode() + b"\n")
        return process

    async def _until_ready(
        self, endpoint: Endpoint, probe: str, process: subprocess.Popen[bytes], log: Path
    ) -> None:
        deadline = time.monotonic() + self.start_timeout
        while process.poll() is None:
            if await _answers(endpoint, probe):
                return
            if time.monotonic() > deadline:
                raise _failure(log, "The engine was not ready within --start-timeout.")
            await asyncio.sleep(0.25)
        raise _failure(log, f"The engine ended as it started (exit status {process.returncode}).")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


async def _answers(endpoint: Endpoint, probe: str) -> bool:
    try:
        async with endpoint.client() as client:
            return (await client.get(endpoint.root + probe, timeout=5)).is_success
    except httpx.TransportError:
        return False


def _flag(name: str, value: Any) -> list[str]:
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    values = value if isinstance(value, list) else [value]
    return [f"--{name}", *(one if isinstance(one, str) else json.dumps(one) for one in values)]


def _failure(log: Path, symptom: str) -> EngineFailed:
    _, found, cause = log.read_text(errors="replace").rpartition(_LAST_WORDS)
    return EngineFailed(printable(f"{cause.strip()[:600] if found else symptom} Its log is {log}."))


def _stop(process: subprocess.Popen[bytes], log: Path, group: bool = False) -> None:
    """It blocks, so no cancellation cuts it short: the next engine needs this one's memory."""
    assert process.stdin is not None
    with process.stdin:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
        process.kill()
        if group:  # `vllm serve` has no reaper to end its engine.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    deadline = time.monotonic() + _STOP_SECONDS
    with contextlib.suppress(OSError), log.open("ab") as file:
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.05)
    return None
