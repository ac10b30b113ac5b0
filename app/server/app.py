"""The FastAPI app: our routes and middleware around vLLM's handlers."""

from importlib.metadata import version
from typing import Protocol

from fastapi import Depends, FastAPI, Request, Response
from prometheus_client import CollectorRegistry, generate_latest

from ..config.deployment import Server
from ..config.keys import is_loopback
from ..engine.config.http import FrontEnd
from ..errors import RequestError
from ..keys.access import Access, CheckKeys
from ..metrics import Metrics
from ..recording.recorder import Recorder
from .admin import Drafter, Speculation, attach_admin
from .admission import AdmissionQueue, Admit, CountSequences
from .body import BodyReader
from .errors import Explainer, ShapeErrors
from .headers import LimitHeaders
from .observe import ObserveRequests, RequestLog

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
    @property
    def swapper(self) -> Drafter: ...
    def attach(self, app: FastAPI) -> None: ...


def create_app(
    backend: Backend,
    queue: AdmissionQueue,
    metrics: Metrics,
    settings: Server,
    access: Access,
    recorder: Recorder | None = None,
) -> FastAPI:
    front_end = backend.front_end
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
        """Answers 200 unless the engine has died or hung, even while it loads or drains."""
        if backend.failed:
            raise RequestError(503, _FAILED)

    @app.get("/ready", response_class=Response)
    async def ready() -> None:
        """Answers 200 while the gateway takes traffic."""
        if error := not_ready_error():
            # The error's `reason` is dropped, so that a probe is not counted as a refusal.
            raise RequestError(error.status, error.message)

    @app.get("/metrics", response_class=Response)
    async def export(request: Request) -> Response:
        """Draftgate's series and vLLM's, for Prometheus. The series by key need a key."""
        sees_keys = await access.check_scrape(request.scope)
        text = generate_latest(metrics.registry) + generate_latest(backend.registry)
        if sees_keys:
            text += metrics.keys.export(access.ring.names)
        by = request.query_params.get("by")  # Only `status --by` asks for these series.
        if by == "kind" or (by == "key" and sees_keys):
            text += metrics.speculation.by_group.export(by)
        is_local = request.client is None or is_loopback(request.client.host)
        if is_local and (sees_keys or not access.needs_key):
            text += generate_latest(metrics.local)
        return Response(text, media_type=_PROMETHEUS_TEXT)

    if access.admins.keys:
        attach_admin(app, backend.speculation, backend.swapper)
    metrics.requests.ready.set_function(lambda: not_ready_error() is None)
    metrics.requests.queue_length.set_function(lambda: queue.length)
    metrics.requests.queue_limit.set(queue.limit)
    log_format = (settings.log_format or front_end.log_format) if front_end.log_requests else None
    log = RequestLog(log_format, metrics.registry.labels["model"], front_end.unlogged_routes)

    # The middleware added last runs first. `backend.attach` adds CORS, which must run before the
    # keys are checked: a preflight needs no key, and a 401 carries the CORS headers.
    bodies = BodyReader(settings)
    app.add_middleware(Admit, queue=queue, bodies=bodies, not_ready_error=not_ready_error)
    app.add_middleware(ShapeErrors, explainer=backend)
    app.add_middleware(CheckKeys, access=access)
    backend.attach(app)
    app.add_middleware(LimitHeaders, max_headers=front_end.max_headers)
    app.add_middleware(
        ObserveRequests, metrics=metrics, log=log, recorder=recorder, routes=app.routes
    )
    return app
