"""Run the gateway on uvicorn, from loading the model to the last request."""

import asyncio
import contextlib
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import uvicorn
import uvloop

from ..config import Deployment
from ..engine.engine import Engine
from ..engine.lifecycle.subprocesses import EngineProcesses
from ..errors import DraftgateError, UsageError
from ..metrics import Metrics
from .admission_queue import AdmissionQueue
from .app import create_app
from .banner import banner, exposure_warning
from .protocol import Connection
from .signals import Signals

logger = logging.getLogger(__name__)

_LAST_WORDS = 3  # Seconds for the clients of a failed or cut engine to get their error.
# Python's lowest limit. The time to parse an integer grows with the square of its length.
_MAX_DIGITS = 640
_CUT = "The server shut down before this answer was finished. Send the request again."


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would stop listening at once, and a probe could not tell that from a crash.


class _Gateway:
    def __init__(
        self,
        deployment: Deployment,
        engine: Engine,
        file_keys: Sequence[str],
        admin_key: str | None,
    ) -> None:
        keys = [*engine.front_end.api_keys, *file_keys]
        settings, drafter = deployment.server, engine.drafter
        self._engine = engine
        self._keyed = bool(keys)
        self._gate = AdmissionQueue(engine.front_end.max_queue)
        self._metrics = Metrics(
            engine.model,
            drafter.method,
            drafter.tokens,
            settings.metrics_window,
            drafter.ceiling,
            engine.baseline,
            drafter.widest,
        )
        self._app = create_app(engine, self._gate, self._metrics, settings, keys, admin_key)
        connection: Any = partial(Connection, timeout=settings.client_timeout)
        config = uvicorn.Config(
            self._app,
            http=connection,
            ws="none",  # No route is a WebSocket, and an upgraded connection has no limits.
            access_log=False,  # `api.request_log` takes its place.
            timeout_graceful_shutdown=_LAST_WORDS,
            **engine.front_end.server_options,
        )
        try:
            config.load()
        except (OSError, AssertionError) as error:
            raise UsageError(
                f"The TLS files cannot be loaded: {error or 'no certificate'}. "
                "Check --ssl-certfile, --ssl-keyfile and --ssl-ca-certs."
            ) from error
        self._http = _HttpServer(config)

    async def run(self, processes: EngineProcesses, signals: Signals) -> None:
        self._warn_if_exposed()
        listening = asyncio.create_task(self._http.serve([self._engine.socket]))
        try:
            await self._engine.start(self._app, self._metrics.speculation, processes)
            async with self._engine.housekeeping(self._http.config.ssl):
                await self._serve(processes, signals)
        finally:
            self._http.should_exit = True
            await listening

    async def _serve(self, processes: EngineProcesses, signals: Signals) -> None:
        engine, gate = self._engine, self._gate
        gate.phase = "ready"
        signals.on_stop = partial(setattr, gate, "phase", "stopping")
        self._announce()
        failure = asyncio.create_task(engine.failure(processes))
        await _until(lambda: signals.stopped or failure.done())
        if not failure.done():
            await self._drain(lambda: signals.hurried or failure.done())
        elif engine.stays_after_failure:
            logger.error("%s", failure.result())
            await _until(lambda: signals.stopped)
        else:
            await asyncio.sleep(1)  # For a probe to see it.
        if failure.done() and (not signals.stopped or engine.stays_after_failure):
            raise DraftgateError(failure.result())
        failure.cancel()

    async def _drain(self, give_up: Callable[[], bool]) -> None:
        engine, gate, grace = self._engine, self._gate, self._engine.front_end.grace

        def drained() -> bool:
            # An answer that is complete may still be on its way to a slow client.
            connections: Any = self._http.server_state.connections
            unsent = any(one.transport.get_write_buffer_size() for one in connections)
            return not (gate.length or engine.busy or unsent)

        logger.info("Stopping. %d running sequences have %d s to finish.", gate.length, grace)
        await _until(lambda: drained() or give_up(), grace)
        if not drained():
            logger.warning("%d sequences had not finished, and end in an error.", gate.length)
            engine.cut(_CUT)

    def _announce(self) -> None:
        text = banner(
            self._engine.socket,
            tls=self._http.config.is_ssl,
            keyed=self._keyed,
            model=self._engine.model,
            drafter=str(self._engine.drafter),
            graphs=str(self._engine.graphs),
        )
        print(text, flush=True)
        self._warn_if_exposed()  # Again, because the first is far up the log by now.

    def _warn_if_exposed(self) -> None:
        if warning := exposure_warning(self._engine.socket, keyed=self._keyed):
            logger.warning("%s", warning)


async def _until(condition: Callable[[], bool], seconds: float = math.inf) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.1)


def prepare(deployment: Deployment, file_keys: Sequence[str], admin_key: str | None) -> None:
    """Refuse what `serve` would before it loads weights. A gateway may be running beside this."""
    with contextlib.closing(Engine(deployment, admin_key is not None, listens=False)) as engine:
        _Gateway(deployment, engine, file_keys, admin_key)


def serve(
    deployment: Deployment,
    file_keys: Sequence[str],
    admin_key: str | None,
    processes: EngineProcesses,
    signals: Signals,
) -> None:
    with contextlib.closing(Engine(deployment, admin=admin_key is not None)) as engine:
        sys.set_int_max_str_digits(_MAX_DIGITS)
        uvloop.run(_Gateway(deployment, engine, file_keys, admin_key).run(processes, signals))
