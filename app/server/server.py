"""Run the gateway on uvicorn, from loading the model to the last request."""

import asyncio
import contextlib
import logging
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import uvicorn
import uvloop

from ..config import Deployment
from ..config.fallback import DefaultsFailed, Fallback
from ..config.layers import PUBLISHED_VARIABLE
from ..engine.engine import Engine
from ..engine.lifecycle.subprocesses import EngineProcesses
from ..errors import DraftgateError, UsageError
from ..keys.access import Access
from ..keys.file import KeyFile
from ..keys.metrics_key import MetricsKeyFile
from ..keys.ring import KeyFileWatcher, KeyRing
from ..learning.plan import LearningPlan
from ..learning.supervisor import Supervisor
from ..metrics import Metrics
from ..recording.recorder import Recorder
from ..recording.writer import RecordWriter
from .admission import AdmissionQueue
from .app import create_app
from .banner import banner, exposure_warning
from .connection import Connection
from .signals import Signals

logger = logging.getLogger(__name__)

_FLUSH_TIMEOUT = 3  # Seconds for the clients of aborted requests to receive their error.
# The lowest limit that Python accepts. Parsing an integer takes time quadratic in its digits.
_MAX_DIGITS = 640
_ABORTED = "The server shut down before this answer was finished. Send the request again."


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        # `Signals` replaces uvicorn's handlers. They close the socket on SIGTERM, which a
        # probe cannot tell from a crash.
        yield


class _Gateway:
    """The constructor builds the app and checks its settings. `run` serves it."""

    def __init__(
        self,
        deployment: Deployment,
        engine: Engine,
        key_file: KeyFile | None,
        admin_key: str | None,
        learning: LearningPlan | None = None,
    ) -> None:
        settings, drafter = deployment.server, engine.drafter
        self._engine = engine
        self._queue = AdmissionQueue(engine.front_end.max_queue)
        self._metrics = Metrics(
            engine.model,
            drafter.method,
            drafter.tokens,
            settings.metrics_window,
            drafter.max_k,
            engine.baseline,
            drafter.max_width,
        )
        registry = self._metrics.registry
        self._metrics.export_fallback(engine.fallback)
        self._metrics.export_cache_share(deployment.cache_share)
        has_api_key = bool(engine.front_end.api_keys)
        self._metrics.export_deployment(deployment, has_api_key, engine.can_be_auto, engine.gpus)
        self._learning = learning and Supervisor(learning, engine, self._metrics)
        ring = KeyRing(engine.front_end.api_keys, admin_key, engine.front_end.has_priorities)
        # These run in threads of their own, from before the first request to after the last.
        self._threads: list[KeyFileWatcher | RecordWriter] = []
        if key_file is not None:
            ring.load(key_file)
            self._threads.append(KeyFileWatcher(key_file, ring, registry))
        if recorder := Recorder.from_settings(settings, self._metrics):
            self._threads.append(recorder.writer)
        access = Access(settings, ring, admin_key, MetricsKeyFile.named_in(os.environ))
        self._has_keys = access.needs_key
        self._app = create_app(engine, self._queue, self._metrics, settings, access, recorder)
        connection: Any = partial(Connection, timeout=settings.client_timeout)
        config = uvicorn.Config(
            self._app,
            http=connection,
            ws="none",  # No route is a WebSocket, and an upgraded connection has no limits.
            access_log=False,  # `RequestLog` replaces it.
            timeout_graceful_shutdown=_FLUSH_TIMEOUT,
            **engine.front_end.server_options,
        )
        try:
            config.load()
        except (OSError, AssertionError) as error:
            raise UsageError(
                f"The TLS files cannot be loaded: {str(error) or 'no certificate'}. "
                "Check --ssl-certfile, --ssl-keyfile and --ssl-ca-certs."
            ) from error
        self._http = _HttpServer(config)

    async def run(self, processes: EngineProcesses, signals: Signals) -> None:
        self._warn_if_exposed()
        for thread in self._threads:
            thread.start()
        listening = asyncio.create_task(self._http.serve([self._engine.socket]))
        try:
            await self._engine.start(self._app, self._metrics, processes)
            async with (
                self._engine.housekeeping(self._app, self._http.config.ssl),
                self._learning.running() if self._learning else contextlib.nullcontext(),
            ):
                await self._serve(processes, signals)
        finally:
            self._http.should_exit = True
            await listening
            for thread in self._threads:
                thread.close()

    async def _serve(self, processes: EngineProcesses, signals: Signals) -> None:
        engine, queue = self._engine, self._queue
        queue.phase = "ready"
        signals.on_stop = partial(setattr, queue, "phase", "stopping")
        self._announce()
        failure = asyncio.create_task(engine.failure(processes))
        await _until(lambda: signals.stopped or failure.done())
        if not failure.done():
            await self._drain(lambda: signals.force_quit or failure.done())
        elif engine.stays_after_failure:
            logger.error("%s", failure.result())
            await _until(lambda: signals.stopped)
        else:
            await asyncio.sleep(1)  # So that a probe can see /health fail before the exit.
        if failure.done() and (not signals.stopped or engine.stays_after_failure):
            raise DraftgateError(failure.result())
        failure.cancel()

    async def _drain(self, give_up: Callable[[], bool]) -> None:
        engine, queue, grace = self._engine, self._queue, self._engine.front_end.shutdown_timeout

        def drained() -> bool:
            # A finished response may still be on its way to a slow client.
            connections: Any = self._http.server_state.connections
            unsent = any(conn.transport.get_write_buffer_size() for conn in connections)
            return not (queue.length or engine.busy or unsent)

        logger.info("Stopping. %d running sequences have %d s to finish.", queue.length, grace)
        await _until(lambda: drained() or give_up(), grace)
        if not drained():
            logger.warning("Aborting %d sequences that did not finish in time.", queue.length)
            engine.abort_all(_ABORTED)

    def _announce(self) -> None:
        text = banner(
            self._engine.socket,
            tls=self._http.config.is_ssl,
            has_keys=self._has_keys,
            model=self._engine.model,
            drafter=str(self._engine.drafter),
            graphs=str(self._engine.graphs),
            fallback=self._engine.fallback,
            switches=self._engine.switches,
        )
        print(text, flush=True)
        self._warn_if_exposed()  # The first warning has scrolled away by now.

    def _warn_if_exposed(self) -> None:
        published = os.environ.get(PUBLISHED_VARIABLE, "")
        if warning := exposure_warning(self._engine.socket, self._has_keys, published):
            logger.warning("%s", warning)


async def _until(condition: Callable[[], bool], seconds: float = math.inf) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.1)


def prepare(
    deployment: Deployment, key_file: KeyFile | None, admin_key: str | None
) -> Fallback | None:
    """Raise the errors that `serve` would raise before it loads weights, or say how it falls back.

    The port is not bound, because a gateway may be running on it.
    """
    build = partial(Engine, deployment, admin_key is not None, listens=False)
    try:
        engine = build()
    except DefaultsFailed as failure:
        engine = build(fallback=failure.fallback)
    with contextlib.closing(engine):
        _Gateway(deployment, engine, key_file, admin_key)
    return engine.fallback


def serve(
    deployment: Deployment,
    key_file: KeyFile | None,
    admin_key: str | None,
    processes: EngineProcesses,
    signals: Signals,
    fallback: Fallback | None,
    learning: LearningPlan | None,
) -> None:
    with contextlib.closing(Engine(deployment, admin_key is not None, fallback=fallback)) as engine:
        sys.set_int_max_str_digits(_MAX_DIGITS)
        gateway = _Gateway(deployment, engine, key_file, admin_key, learning)
        uvloop.run(gateway.run(processes, signals))
