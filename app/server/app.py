"""The FastAPI app: our routes and middleware around vLLM's handlers."""

import logging
from importlib.metadata import version
from typing import Protocol

from fastapi import Depends, FastAPI, Request, Response
from prometheus_client import CollectorRegistry, generate_latest

from ..config.deployment import Server
from ..engine.config.http import FrontEnd
from ..errors import RequestError, UsageError
from ..keys.metrics_key import MetricsKeyFile
from ..keys.ring import KeyRing
from ..metrics import Metrics
from ..recording.recorder import Recorder
from .admin import Speculation, attach_admin
from .admission_queue import AdmissionQueue
from .middleware.admission import Admit, CountSequences
from .middleware.auth import MetricsReaders, RequireKey
from .middleware.baggage import RestoreHeaders
from .middleware.errors import Explainer, ShapeErrors
from .middleware.headers import LimitHeaders
from .middleware.observe import ObserveRequests
from .middleware.quota import LimitKeys
from .request_log import RequestLog
from .scope import ADAPTERS, ADMIN, PROBES

logger = logging.getLogger(__name__)

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_FAILED = "The engine has died or hung. Use another server until this one is restarted."
_METRICS_CLOSED = (
    "The API key or metrics key is missing or wrong. Send it as `Authorization: Bearer KEY`."
)


class Backend(Explainer, Protocol):
    """The part of `Engine` that the app uses."""

    @property
    def failed(self) -> bool: ...
    @property
    def front_end(self) -> FrontEnd: ...
    @property
    def registry(self) -> CollectorRegistry: ...
    @property
    def speculation(self) -> Speculation: ...
    def attach(self, app: FastAPI) -> None: ...


def create_app(
    backend: Backend,
    queue: AdmissionQueue,
    metrics: Metrics,
    settings: Server,
    ring: KeyRing,
    admin_key: str | None = None,
    recorder: Recorder | None = None,
    metrics_key: MetricsKeyFile | None = None,
) -> FastAPI:
    front_end = backend.front_end
    # This is decided once, so a key file that loses its last key never opens a route.
    needs_key = bool(ring.keys or settings.api_key_file)
    admins = KeyRing([] if admin_key is None else [admin_key])
    readers = MetricsReaders([ring, admins], metrics_key)
    if settings.close_metrics and not needs_key:
        raise UsageError("--close-metrics needs a key. Set DRAFTGATE_API_KEY or --api-key-file.")
    app = FastAPI(
        title="Draftgate",
        version=version("draftgate"),
        dependencies=[Depends(CountSequences(queue, settings, recorder))],
        **front_end.app_options,
    )

    def not_ready_error() -> RequestError | None:
        return RequestError(503, _FAILED) if backend.failed else queue.not_ready_error

    @app.get("/health", response_class=Response)
    async def health() -> None:
        """200 unless the engine has died or hung. So also while it loads and while it drains."""
        if backend.failed:
            raise RequestError(503, _FAILED)

    @app.get("/ready", response_class=Response)
    async def ready() -> None:
        """200 while the gateway takes traffic."""
        if error := not_ready_error():
            # Without `reason`, so that a probe is not counted in the refusals.
            raise RequestError(error.status, error.message)

    @app.get("/metrics", response_class=Response)
    async def export(request: Request) -> Response:
        """Draftgate's series and vLLM's, for Prometheus. Those of each key need a key."""
        has_key = needs_key and await readers.include(request.scope)
        if settings.close_metrics and not has_key:
            raise RequestError(401, _METRICS_CLOSED, reason="key")
        text = generate_latest(metrics.registry) + generate_latest(backend.registry)
        if has_key:
            text += metrics.keys.export(ring.names)
        return Response(text, media_type=_PROMETHEUS_TEXT)

    metrics.requests.ready.set_function(lambda: not_ready_error() is None)
    metrics.requests.queue_length.set_function(lambda: queue.length)
    metrics.requests.queue_limit.set(queue.limit)
    log_format = (settings.log_format or front_end.log_format) if front_end.log_requests else None
    log = RequestLog(log_format, metrics.labels["model"], front_end.unlogged_routes)

    # The middleware added last runs first. `backend.attach` adds CORS, which must run outside
    # auth: a preflight needs no key, and a 401 carries the CORS headers.
    app.add_middleware(Admit, queue=queue, limits=settings, not_ready_error=not_ready_error)
    app.add_middleware(ShapeErrors, explainer=backend)
    if admin_key is not None:
        attach_admin(app, backend.speculation)
    _require_keys(app, settings, ring if needs_key else None, admins)
    backend.attach(app)
    app.add_middleware(LimitHeaders, max_headers=front_end.max_headers)
    app.add_middleware(
        ObserveRequests, metrics=metrics, log=log, recorder=recorder, routes=app.routes
    )
    app.add_middleware(RestoreHeaders)
    return app


def _require_keys(app: FastAPI, settings: Server, ring: KeyRing | None, admins: KeyRing) -> None:
    admin_routes = {ADMIN} if admins.keys else set()
    if settings.close_adapters:
        admin_routes |= ADAPTERS
        if not admins.keys:
            logger.warning(
                "With --close-adapters and no admin key, nobody can load or unload an adapter. "
                "Set DRAFTGATE_ADMIN_KEY."
            )
    if admin_routes:
        app.add_middleware(
            RequireKey, ring=admins, requires_key=admin_routes.__contains__, admin=True
        )
    if ring is not None:
        keyless = admin_routes | PROBES  # /metrics checks keys itself, because it takes others too.
        app.add_middleware(LimitKeys)
        app.add_middleware(RequireKey, ring=ring, requires_key=lambda path: path not in keyless)
