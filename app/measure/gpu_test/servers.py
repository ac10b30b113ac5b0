"""The servers of a run. One gateway serves every stage, unless a stage ends it."""

import contextlib
import logging
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path

from ...config import Deployment
from ...config.export import document_of, with_drafter, with_engine, without_drafter
from ...errors import DraftgateError
from ...utils import hardware
from ..launch.launcher import Gateway, Launcher
from .report import GpuTestReport, ProcessRecord

logger = logging.getLogger(__name__)

REFERENCE, ON_AUTO, FIXED, STOCK_VLLM = "no-drafter", "auto", "fixed-k", "vllm-serve"
_DEFAULT_TOKENS = 3
# Two servers are up in the race, and CUDA graphs take memory beyond their shares.
_GPU_SHARE = 0.4


@dataclass(frozen=True)
class DeploymentUnderTest:
    deployment: Deployment
    launcher: Launcher
    # The variables that the gateway sets for itself, and `vllm serve` must be given.
    vllm_variables: Mapping[str, str]


@dataclass(frozen=True)
class Servers:
    """Starts servers, and puts each one's deployment, start and log in the report."""

    launcher: Launcher
    report: GpuTestReport
    logs: Path

    @contextlib.asynccontextmanager
    async def gateway(
        self, name: str, deployment: Deployment, admin: bool = False
    ) -> AsyncIterator[Gateway]:
        process, started = self._record(name, deployment), time.monotonic()
        async with self.launcher.serving(deployment, process.log, admin=admin) as gateway:
            process.seconds_to_ready = round(time.monotonic() - started, 1)
            yield gateway

    @contextlib.asynccontextmanager
    async def stock_vllm(
        self, deployment: Deployment, variables: Mapping[str, str]
    ) -> AsyncIterator[Gateway]:
        process, started = self._record(STOCK_VLLM, deployment), time.monotonic()
        async with self.launcher.serving_vllm(deployment, process.log, variables) as server:
            process.seconds_to_ready = round(time.monotonic() - started, 1)
            yield server
            # `vllm serve` logs a misleading EngineDeadError on SIGTERM.
            process.log_bytes = process.log.stat().st_size

    def _record(self, name: str, deployment: Deployment) -> ProcessRecord:
        while name in self.report.processes:
            name += "-again"
        process = ProcessRecord(self.logs / f"{name}.log", document_of(deployment))
        self.report.processes[name] = process
        logger.info("Starting the server %s. Its log is %s.", name, process.log)
        return process


class StageServers:
    def __init__(self, under_test: DeploymentUnderTest, report: GpuTestReport, logs: Path) -> None:
        self._servers = Servers(under_test.launcher, report, logs)
        self._vllm_variables = under_test.vllm_variables
        self._deployment = _sharing_memory(under_test.deployment, report.has_gpu)
        drafter = self._deployment.drafter
        ceiling = drafter.max_speculative_tokens or _DEFAULT_TOKENS
        self.tokens = drafter.fixed_tokens or min(_DEFAULT_TOKENS, ceiling)
        self._stack = contextlib.AsyncExitStack()
        self._running: Gateway | None = None
        self._auto_failure: DraftgateError | None = None

    def reference(self) -> AbstractAsyncContextManager[Gateway]:
        return self._servers.gateway(REFERENCE, without_drafter(self._deployment))

    def stock_vllm(self) -> AbstractAsyncContextManager[Gateway]:
        return self._servers.stock_vllm(self._with_tokens(self.tokens), self._vllm_variables)

    async def on_auto(self) -> Gateway:
        if self._auto_failure:
            raise self._auto_failure
        try:
            gateway = await self._kept(ON_AUTO, "auto")
        except DraftgateError as failure:
            self._auto_failure = failure  # A second start would only fail as slowly.
            raise
        await gateway.speculation(pin="auto")
        return gateway

    async def with_fixed_k(self) -> tuple[Gateway, str]:
        """A gateway, and how its K is fixed. If `auto` fails, vLLM's scheduler may still start."""
        try:
            gateway = await self.on_auto()
        except DraftgateError:
            return await self._kept(FIXED, self.tokens), f"K={self.tokens}"
        tokens = min(self.tokens, (await gateway.speculation())["max_speculative_tokens"])
        await gateway.speculation(pin=tokens)
        return gateway, f"K pinned at {tokens}"

    async def close(self) -> None:
        self._running = None
        await self._stack.aclose()

    async def _kept(self, name: str, tokens: int | str) -> Gateway:
        if self._running is None or not await self._running.is_ready():
            await self.close()
            serving = self._servers.gateway(name, self._with_tokens(tokens), name == ON_AUTO)
            self._running = await self._stack.enter_async_context(serving)
        return self._running

    def _with_tokens(self, tokens: int | str) -> Deployment:
        # A lookup that is not stated is on with `auto`, and off while K is a number.
        return with_drafter(self._deployment, lookup=None, num_speculative_tokens=tokens)


def _sharing_memory(deployment: Deployment, gpu: bool) -> Deployment:
    engine = dict(deployment.engine)
    if gpu:
        stated = float(engine.get("gpu_memory_utilization", _GPU_SHARE))
        engine["gpu_memory_utilization"] = min(stated, _GPU_SHARE)
    else:
        engine = {"kv_cache_memory_bytes": hardware.GIB, "enforce_eager": True} | engine
    return with_engine(deployment, engine)
