"""The FastAPI app: our routes and middleware around vLLM's handlers."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Protocol

from fastapi import Depends, FastAPI, Response
from prometheus_client import CollectorRegistry, generate_latest

from ..config.deployment import Server
from ..engine.config.http import FrontEnd
from ..errors import RequestError, UsageError
from ..metrics import Metrics
from .admin import Speculation, attach_admin
from .admission_queue import AdmissionQueue
from .middleware.admission import Admit, CountSequences
from .middleware.auth import RequireKey
from .middleware.errors import Explainer, ShapeErrors
from .middleware.headers import LimitHeaders
from .middleware.observe import ObserveRequests
from .recorder import Recorder
from .request_log import RequestLog
from .scope import ADMIN, PROBES

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_FAILED = "The engine has died or hung. Use another server until this one is restarted."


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
    keys: Sequence[str],
    admin_key: str | None = None,
    recorder: Recorder | None = None,
) -> FastAPI:
    front_end = backend.front_end
    if settings.close_metrics and not keys:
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
    async def export() -> Response:
        """Draftgate's series and vLLM's, for Prometheus."""
        text = generate_latest(metrics.registry) + generate_latest(backend.registry)
        return Response(text, media_type=_PROMETHEUS_TEXT)

    metrics.requests.ready.set_function(lambda: not_ready_error() is None)
    metrics.requests.queue_length.set_function(lambda: queue.length)
    metrics.requests.queue_limit.set(queue.limit)
    log_format = (settings.log_format or front_end.log_format) if front_end.log_requests else None
    log = RequestLog(log_format, front_end.unlogged_routes)

    # The middleware added last runs first. `backend.attach` adds CORS, which must run outside
    # auth: a preflight needs no key, and a 401 carries the CORS headers.
    app.add_middleware(Admit, queue=queue, limits=settings, not_ready_error=not_ready_error)
    app.add_middleware(ShapeErrors, explainer=backend)
    open_routes = PROBES - {"/metrics"} if settings.close_metrics else PROBES
    if admin_key is not None:
        if admin_key in keys:
            raise UsageError(
                "The admin key is also an API key, so clients could set K. Use another."
            )
        attach_admin(app, backend.speculation)
        app.add_middleware(
            RequireKey, keys=[admin_key], requires_key=ADMIN.__eq__, name="admin key"
        )
        open_routes |= {ADMIN}
    if keys:
        app.add_middleware(
            RequireKey, keys=keys, requires_key=lambda path: path not in open_routes, name="API key"
        )
    backend.attach(app)
    app.add_middleware(LimitHeaders, max_headers=front_end.max_headers)
    app.add_middleware(
        ObserveRequests, metrics=metrics.requests, log=log, recorder=recorder, routes=app.routes
    )
    return app
