"""vLLM's `AsyncLLMEngine`, from a deployment to its shutdown."""

import argparse
import asyncio
import contextlib
import logging
import ssl
from collections.abc import AsyncIterator, Callable
from functools import partial
from http import HTTPStatus
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import vllm
from fastapi import FastAPI
from prometheus_client import CollectorRegistry
from vllm import AsyncEngineArgs, envs
from vllm.config import VllmConfig
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.utils.ssl import SSLCertRefresher
from vllm.exceptions import GracefulHTTPError
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.gc_utils import freeze_gc_heap
from vllm.v1.metrics.prometheus import get_prometheus_registry

from drafters.releases import untested

from ..config import Deployment
from ..config.fallback import DefaultsFailed, Fallback
from ..errors import DraftgateError, RequestError, UsageError
from ..metrics import Metrics
from ..patching.patch import usable
from ..request_context import RequestContext
from ..speculation.lookup.prediction import take_predictions
from ..speculation.lookup.prediction_counts import receive_counts
from ..speculation.lookup.request_args import Capture
from ..speculation.scheduler_rpc import SchedulerRPC
from ..speculation.settings import HookSettings, LookupSettings
from ..swap.swapper import Swapper
from .config.resolve import resolve_config
from .frontend import request_errors
from .frontend.client import Client
from .frontend.routes import TASKS, attach_routes, endpoint_plugins_running
from .frontend.stats import StepLogger
from .lifecycle import watchdog
from .lifecycle.startup_errors import cause_of, explained, hint_for, is_of_the_machine
from .lifecycle.subprocesses import EngineProcesses
from .lifecycle.warm_up import warm_up
from .patches import PATCHES, log_redaction, usage
from .patches.background_responses import follow_background_responses
from .patches.request_checks import allow_with_a_drafter, limit_prompt_size
from .patches.teams import divide_caches, divide_responses
from .patches.token_by_token import parse_token_by_token

logger = logging.getLogger(__name__)
# Tracebacks go with vLLM's own, where a request's text is withheld.
_vllm_logger = logging.getLogger("vllm.draftgate")

_USAGE = UsageContext.OPENAI_API_SERVER
# ROCm can take this long to free a GPU, and may keep the memory of a process that is killed sooner.
_TEARDOWN_SECONDS = 15
_KILLED = (
    "It ended with no error of its own, as when the system kills it for lack of memory. "
    "Check the free memory, and the kernel's log."
)


class Engine:
    """The constructor checks the options and takes the port. No weights load before `start`."""

    def __init__(
        self,
        deployment: Deployment,
        admin: bool = False,
        listens: bool = True,
        fallback: Fallback | None = None,
    ) -> None:
        if warning := untested(vllm.__version__):
            logger.warning("%s", warning)
        usable(PATCHES.values())
        watchdog.extend_step_timeout(deployment.server.stall_timeout)
        self._client: Any = None
        self._stalled = False
        self._settings = deployment.server
        self.fallback = fallback
        dropped = fallback.dropped if fallback else ()
        resolved = resolve_config(
            deployment, _create_config, admin=admin, listens=listens, dropped=dropped
        )
        self._defaults = () if fallback else resolved.defaults
        self._args = resolved.args
        self._config = resolved.vllm_config
        self.socket = resolved.socket
        self.drafter = resolved.drafter
        self.graphs = resolved.graphs
        self.front_end = resolved.front_end
        self.model: str = (self._args.served_model_name or [self._args.model])[0]
        times_drafter = "drafter_time" in HookSettings.required(self._config).worker_patches
        self.speculation = SchedulerRPC(
            resolved.steering, self.drafter.tokens, resolved.lookup, times_drafter
        )
        self.baseline = resolved.baseline
        self.switches, self.can_be_auto = resolved.switches, resolved.can_be_auto
        # The GPUs of one engine core.
        self.gpus: int = 0 if current_platform.is_cpu() else self._config.parallel_config.world_size
        self.swapper = Swapper(self._config, self.drafter.method, self.speculation)

    @property
    def registry(self) -> CollectorRegistry:
        collectors: CollectorRegistry = get_prometheus_registry()
        return collectors

    @property
    def busy(self) -> bool:
        return self._client is not None and self._client.get_num_unfinished_requests() > 0

    @property
    def failed(self) -> bool:
        return self._stalled or (self._client is not None and self._client.errored)

    @property
    def stays_after_failure(self) -> bool:
        return bool(envs.VLLM_KEEP_ALIVE_ON_ENGINE_DEATH)

    def capture_with(self, choose: Callable[[RequestContext, int], Capture | None]) -> None:
        self._client.choose_capture = choose

    def attach(self, app: FastAPI) -> None:
        attach_routes(app, self._args)

    def explain(self, error: BaseException) -> RequestError:
        explanation = request_errors.explain(error)
        if explanation.status == 500:
            _vllm_logger.error("The request failed.", exc_info=error)
        return explanation

    def hidden_cause(self, ctx: RequestContext) -> RequestError:
        """The cause of an error that vLLM calls internal. vLLM's message may quote a prompt."""
        if self.failed:
            return RequestError(503, request_errors.DEAD)
        if self._client is not None and self._client.refusal is not None:
            return request_errors.explain(self._client.refusal)
        if ctx.usage is not None and ctx.usage.failed and ctx.usage.structured:
            return RequestError(400, request_errors.UNSATISFIABLE, "response_format")
        return RequestError(500, request_errors.UNEXPECTED)

    def _why_failed(self, ctx: RequestContext, raised: BaseException | None) -> RequestError:
        if raised is None or (ctx.usage is not None and ctx.usage.failed):
            return self.hidden_cause(ctx)
        error = self.explain(raised)
        return self.hidden_cause(ctx) if error.status == 500 else error

    async def start(self, app: FastAPI, metrics: Metrics, processes: EngineProcesses) -> None:
        """Load the weights, give the handlers their state, and warm up."""
        try:
            await self._start(app, metrics, processes)
        except DraftgateError as error:
            if not self._defaults or isinstance(error, UsageError) or is_of_the_machine(str(error)):
                raise
            raise DefaultsFailed(error, self._defaults) from error

    async def _start(self, app: FastAPI, metrics: Metrics, processes: EngineProcesses) -> None:
        await self._load(metrics, processes)
        timeout = watchdog.warm_up_timeout(self._settings.stall_timeout)
        watching = asyncio.create_task(self.failure(processes, timeout))
        preparing = asyncio.create_task(self._prepare(app, metrics))
        await asyncio.wait([watching, preparing], return_when=asyncio.FIRST_COMPLETED)
        if self.failed:
            failure = await watching
            if not preparing.cancel():
                preparing.exception()
            raise DraftgateError(f"The warm-up failed. {failure}")
        watching.cancel()
        await preparing

    async def failure(self, processes: EngineProcesses, seconds: int | None = None) -> str:
        """Wait until the engine fails, end its requests, and say what happened."""
        timeout = seconds or self._settings.stall_timeout
        self._stalled = await watchdog.watch(self._client, timeout) == "stalled"
        self.abort_all(request_errors.DEAD)
        if self._stalled:
            return (
                f"The engine hung: it had work and finished no step in {timeout} s. "
                "If one step can take that long here, raise --stall-timeout."
            )
        return f"The engine died. {_with_hint(processes.cause())}"

    def abort_all(self, message: str) -> None:
        """End every running request with this error."""
        self._client.refuse_all(GracefulHTTPError(message, HTTPStatus.SERVICE_UNAVAILABLE))

    @contextlib.asynccontextmanager
    async def housekeeping(self, app: FastAPI, tls: ssl.SSLContext | None) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(endpoint_plugins_running(app))
            stack.callback(asyncio.create_task(self._flush_statistics()).cancel)
            stack.callback(asyncio.create_task(self.speculation.keep_metrics()).cancel)
            if self._args.enable_ssl_refresh and tls is not None:
                files = (self._args.ssl_keyfile, self._args.ssl_certfile, self._args.ssl_ca_certs)
                stack.callback(SSLCertRefresher(tls, *files).stop)
            yield

    def close(self) -> None:
        if self._client is not None:
            self._client.shutdown(timeout=1 if self._stalled else _TEARDOWN_SECONDS)
        if self._args.uds:
            Path(self._args.uds).unlink(missing_ok=True)
        self.socket.close()

    async def _load(self, metrics: Metrics, processes: EngineProcesses) -> None:
        hide_acceptance = usage.ask_for_acceptance(self._config)
        try:
            self._client = await asyncio.to_thread(
                Client.from_vllm_config,
                self._config,
                usage_context=_USAGE,
                stat_loggers=[partial(StepLogger, metrics.speculation)],
                enable_log_requests=self._args.enable_log_requests,
                aggregate_engine_logging=self._args.aggregate_engine_logging,
                disable_log_stats=self._args.disable_log_stats,
            )
        except Exception as error:
            in_core = "core initialization failed" in str(error)
            cause = processes.cause() or (None if in_core else cause_of(error))
            if not in_core and cause and not hint_for(cause):
                _vllm_logger.error("The engine client failed to start.", exc_info=error)
            raise DraftgateError(f"The engine did not start. {_with_hint(cause)}") from error
        if LookupSettings.of(self._config) is not None:
            receive_counts(self._client.engine_core)
        self._client.stale_prefixes = self.swapper.stale_prefixes
        limit_prompt_size(self._client, self._settings.max_prompt_chars)
        divide_caches(self._client, self._settings.share_cache)
        usage.count_usage(
            self._client.output_processor,
            hide_acceptance=hide_acceptance,
            count_drafts=metrics.count if self._config.speculative_config else None,
        )
        if not (self._args.enable_log_requests or self._args.log_error_stack):
            log_redaction.withhold_request_text()

    async def _prepare(self, app: FastAPI, metrics: Metrics) -> None:
        await self._client.reset_mm_cache()
        with explained():
            await init_app_state(self._client, app.state, self._args, TASKS)
        parse_token_by_token(app.state, self._client)
        take_predictions(app.state, self._client, self._args.chat_template)
        divide_responses(app.state.openai_serving_responses)
        follow_background_responses(app.state.openai_serving_responses, self._why_failed)
        for handler in (app.state.openai_serving_chat, app.state.openai_serving_completion):
            usage.count_beam_search(handler)
        allow_with_a_drafter()
        # vLLM's error handler would stop this server when the engine dies. `server` does that.
        app.state.server = SimpleNamespace()
        try:
            await warm_up(self._client, self.speculation.widths, bool(self._settings.learn))
            await self.speculation.start(self._client, metrics.speculation)
        except Exception as error:
            if not self.failed:
                _vllm_logger.error("The warm-up failed.", exc_info=error)
            cause = cause_of(error.__cause__ or error)
            raise DraftgateError(f"The warm-up failed. {_with_hint(cause)}") from error
        await self.swapper.start(metrics.learning)
        freeze_gc_heap()  # Else each full collection walks the objects of the start-up.
        envs.enable_envs_cache()  # Or each request would parse vLLM's variables again.

    async def _flush_statistics(self) -> None:
        while True:  # vLLM's own logger keeps every step until this is called.
            await asyncio.sleep(envs.VLLM_LOG_STATS_INTERVAL)
            await self._client.do_log_stats()


def _create_config(args: argparse.Namespace) -> VllmConfig:
    return AsyncEngineArgs.from_cli_args(args).create_engine_config(_USAGE)


def _with_hint(cause: str | None) -> str:
    if cause is None:
        return _KILLED
    return f"{cause} {hint_for(cause) or 'The log above has the details.'}"
