"""Count and time every request."""

import time
from collections.abc import Sequence

from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.metrics import RequestMetrics

CLIENT_LEFT = 499  # nginx's number for it.


class ObserveRequests:
    def __init__(self, app: ASGIApp, metrics: RequestMetrics, routes: Sequence[BaseRoute]) -> None:
        self.app = app
        self._metrics = metrics
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        status, ended = 500, False

        async def watch_receive() -> Message:
            nonlocal status, ended
            message = await receive()
            if message["type"] == "http.disconnect" and not ended:
                status, ended = CLIENT_LEFT, True
            return message

        async def watch_send(message: Message) -> None:
            nonlocal status, ended
            if not ended:
                if message["type"] == "http.response.start":
                    status = message["status"]
                else:
                    ended = not message.get("more_body", False)
            await send(message)

        started = time.perf_counter()
        self._metrics.started()
        try:
            await self.app(scope, watch_receive, watch_send)
        finally:
            seconds = time.perf_counter() - started
            self._metrics.finished(self._route(scope), status if ended else 500, seconds)

    def _route(self, scope: Scope) -> str:
        """The route's pattern, never the client's path, which could fill Prometheus."""
        route = scope.get("route")
        if route is None:  # Refused before it was routed, or not found.
            route = next((r for r in self._routes if r.matches(scope)[0] != Match.NONE), None)
        return getattr(route, "path", "other")
