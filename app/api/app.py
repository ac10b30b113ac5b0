"""The FastAPI app: our routes and middleware around vLLM's handlers."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, Protocol

from fastapi import FastAPI, Response
from prometheus_client import CollectorRegistry, generate_latest

from app.api.headers import LimitHeaders
from app.api.keys import RequireKey
from app.api.observe import ObserveRequests
from app.metrics import Metrics

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


class Backend(Protocol):
    """What the app needs of `app.engine`."""

    @property
    def alive(self) -> bool: ...
    @property
    def api_keys(self) -> Sequence[str]: ...
    @property
    def max_headers(self) -> int: ...
    @property
    def registry(self) -> CollectorRegistry: ...
    def app_options(self) -> dict[str, Any]: ...
    def attach(self, app: FastAPI) -> None: ...


def create_app(backend: Backend, metrics: Metrics) -> FastAPI:
    app = FastAPI(title="Draftgate", version=version("draftgate"), **backend.app_options())
    app.state.stopping = False

    @app.get("/health", response_class=Response)
    async def health() -> Response:
        """200 while the engine lives."""
        return Response(status_code=200 if backend.alive else 503)

    @app.get("/ready", response_class=Response)
    async def ready() -> Response:
        """200 while the gateway takes traffic."""
        return Response(status_code=200 if backend.alive and not app.state.stopping else 503)

    @app.get("/metrics", response_class=Response)
    async def export() -> Response:
        """Draftgate's series and vLLM's, for Prometheus."""
        text = generate_latest(metrics.registry) + generate_latest(backend.registry)
        return Response(text, media_type=_PROMETHEUS_TEXT)

    # The middleware added last runs first. CORS so answers a preflight, which has no key.
    if backend.api_keys:
        app.add_middleware(RequireKey, keys=backend.api_keys)
    backend.attach(app)
    app.add_middleware(LimitHeaders, most=backend.max_headers)
    app.add_middleware(ObserveRequests, metrics=metrics.requests, routes=app.routes)
    return app
