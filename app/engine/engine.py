"""vLLM's `AsyncLLMEngine`, from a deployment to its shutdown."""

import asyncio
import contextlib
import errno
import logging
import socket
from collections.abc import AsyncIterator, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn
import vllm
from fastapi import FastAPI
from prometheus_client import CollectorRegistry
from pydantic import ValidationError
from vllm import AsyncEngineArgs, AsyncLLMEngine, envs
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.launcher import setup_server
from vllm.entrypoints.launchers.utils.server_utils import get_uvicorn_log_config
from vllm.entrypoints.launchers.utils.ssl import SSLCertRefresher
from vllm.logger import configure_logging_from_args
from vllm.usage.usage_lib import UsageContext
from vllm.utils.gc_utils import freeze_gc_heap
from vllm.v1.metrics.prometheus import get_prometheus_registry

from app.config import Deployment
from app.engine import cpu, repairs
from app.engine.arguments import make_parser, parse_arguments
from app.engine.compat import cli_args, cli_env_setup
from app.engine.routes import TASKS, attach_routes
from app.engine.speculation import running_drafter
from app.engine.statistics import StepLogger
from app.errors import DraftgateError, UsageError
from app.metrics import SpeculationMetrics
from drafters.releases import untested

logger = logging.getLogger(__name__)

_USAGE = UsageContext.OPENAI_API_SERVER


class Engine:
    """Making one checks the options and takes the port. No weights load before `load`."""

    def __init__(self, deployment: Deployment) -> None:
        if warning := untested(vllm.__version__):
            logger.warning("%s", warning)
        cli_env_setup()
        self._client: Any = None
        self._args = args = parse_arguments(deployment, make_parser())
        with _explained():
            configure_logging_from_args(args)
            cli_args.validate_parsed_serve_args(args)
            self.socket = self._bind()
            self._config = AsyncEngineArgs.from_cli_args(args).create_engine_config(_USAGE)
        if self._config.model_config.runner_type != "generate":
            raise UsageError(
                f"{args.model} would run as a pooling model (--runner, --convert), and Draftgate "
                "only generates text. Serve it with `vllm serve`."
            )
        self.drafter = running_drafter(deployment, self._config)
        self.model: str = (args.served_model_name or [args.model])[0]
        self.api_keys: list[str] = [key for key in args.api_key or [envs.VLLM_API_KEY] if key]
        self.max_headers: int = args.h11_max_header_count
        if args.choose_cache_size:
            cpu.choose_cache_size(self._config)
        repairs.install(self._config)

    @property
    def alive(self) -> bool:
        return self._client is not None and not self._client.errored

    @property
    def registry(self) -> CollectorRegistry:
        registry: CollectorRegistry = get_prometheus_registry()
        return registry

    def app_options(self) -> dict[str, Any]:
        """The `vllm serve` flags that are FastAPI's."""
        options = {"root_path": self._args.root_path or ""}
        if self._args.disable_fastapi_docs:
            return options | {"openapi_url": None}
        if self._args.enable_offline_docs:
            return options | {"docs_url": None, "redoc_url": None}
        return options

    def server_options(self) -> dict[str, Any]:
        """The `vllm serve` flags that are uvicorn's."""
        args = self._args
        same = ("ssl_keyfile", "ssl_certfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers")
        options = {name: getattr(args, name) for name in same} | {
            "log_level": args.uvicorn_log_level,
            "access_log": not args.disable_uvicorn_access_log,
            "timeout_keep_alive": envs.VLLM_HTTP_TIMEOUT_KEEP_ALIVE,
            "timeout_graceful_shutdown": self._config.shutdown_timeout,
            "h11_max_incomplete_event_size": args.h11_max_incomplete_event_size,
        }
        if (log_config := get_uvicorn_log_config(args)) is not None:
            options["log_config"] = log_config
        return options

    def attach(self, app: FastAPI) -> None:
        attach_routes(app, self._args)

    def load(self, metrics: SpeculationMetrics) -> None:
        """Start the engine core and load the weights. This blocks, and a signal interrupts it."""
        try:
            self._client = AsyncLLMEngine.from_vllm_config(
                self._config,
                usage_context=_USAGE,
                stat_loggers=[partial(StepLogger, metrics)],
                enable_log_requests=self._args.enable_log_requests,
                aggregate_engine_logging=self._args.aggregate_engine_logging,
                disable_log_stats=self._args.disable_log_stats,
            )
        except Exception as error:
            raise DraftgateError(
                f"The engine did not start: {_cause(error)} vLLM's log above has the details."
            ) from error

    @contextlib.asynccontextmanager
    async def serving(self, app: FastAPI, server: uvicorn.Server) -> AsyncIterator[None]:
        """Give the handlers their state, and keep vLLM's housekeeping running."""
        async with contextlib.AsyncExitStack() as stack:
            await self._client.reset_mm_cache()
            with _explained():
                await init_app_state(self._client, app.state, self._args, TASKS)
            app.state.server = server  # vLLM's error handler stops it when the engine dies.
            for chore in (self._flush_statistics(), self._stop_when_dead(server)):
                stack.callback(asyncio.create_task(chore).cancel)
            if self._args.enable_ssl_refresh:
                files = (self._args.ssl_keyfile, self._args.ssl_certfile, self._args.ssl_ca_certs)
                stack.callback(SSLCertRefresher(server.config.ssl, *files).stop)
            freeze_gc_heap()  # Else each full collection walks all that start-up left behind.
            yield

    def close(self) -> None:
        if self._client is not None:
            self._client.shutdown()
        if self._args.uds:  # A socket file that stays would refuse the next start.
            Path(self._args.uds).unlink(missing_ok=True)
        self.socket.close()

    async def _stop_when_dead(self, server: uvicorn.Server) -> None:
        """vLLM's own watchdog misses an engine that dies before its first request."""
        while self.alive or envs.VLLM_KEEP_ALIVE_ON_ENGINE_DEATH:  # noqa: ASYNC110
            await asyncio.sleep(1)
        await asyncio.sleep(1)  # For the waiting clients to get their error.
        server.should_exit = True

    async def _flush_statistics(self) -> None:
        while True:  # vLLM's own logger keeps every step until this is called.
            await asyncio.sleep(envs.VLLM_LOG_STATS_INTERVAL)
            await self._client.do_log_stats()

    def _bind(self) -> socket.socket:
        """`setup_server` also loads the tool and reasoning parser plug-ins."""
        args = self._args
        try:
            listener: socket.socket = setup_server(args, reuse_port=False)[1]
        except OSError as error:
            where = args.uds or f"{args.host}:{args.port}"
            flag = "--uds" if args.uds else "--port" if error.errno in _PORT_ERRORS else "--host"
            raise DraftgateError(
                f"Cannot listen on {where}: {error.strerror or error}. Choose another {flag}."
            ) from error
        return listener


_PORT_ERRORS = (errno.EADDRINUSE, errno.EACCES)
_CURES = {
    "Model Runner V1 does not support": "That needs the V2 runner: use a GPU, or on a CPU install "
    "triton-cpu, and leave VLLM_USE_V2_MODEL_RUNNER unset. Else choose another drafter.",
}


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """vLLM refuses a setting with whatever exception is at hand."""
    try:
        yield
    except DraftgateError:
        raise
    except OSError as error:
        raise DraftgateError(f"vLLM cannot read the model: {_cause(error)}") from error
    except Exception as error:
        cause = _cause(error)
        cure = next((f" {cure}" for sign, cure in _CURES.items() if sign in cause), "")
        raise UsageError(f"vLLM refuses these settings: {cause}{cure}") from error


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):  # Its text repeats the input, hub token included.
        text = "; ".join(
            f"{'.'.join(map(str, item['loc']))}: {item['msg']}".removeprefix(": ")
            for item in error.errors()
        )
    else:
        text = str(error.args[0] if isinstance(error, KeyError) else error)
    text = " ".join(text.replace("Value error, ", "").removeprefix("Error: ").split())
    return (text or type(error).__name__).rstrip(".") + "."
