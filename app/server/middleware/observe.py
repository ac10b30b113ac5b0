"""Give every request an id, and count, time, log and record it."""

import re
import time
import uuid
from collections.abc import Awaitable, Sequence
from functools import partial

from starlette.datastructures import MutableHeaders
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...metrics import Metrics
from ...metrics.keys import Outcome
from ...recording.recorder import Recorder
from ...request_context import RequestContext, Usage, current
from ..request_log import RequestLog
from ..scope import CONTEXT_KEY, PROBES

CLIENT_LEFT = 499  # nginx's status for a client that disconnected.
_OUTCOMES: dict[int, Outcome] = {CLIENT_LEFT: "aborted", 429: "limited", 503: "refused"}
_ID_HEADER = "x-request-id"
# An id that is safe in any log format, and that a spreadsheet does not read as a formula.
_PLAIN_ID = re.compile(r"[A-Za-z0-9][\w.:/+=-]{0,255}", re.ASCII)


class ObserveRequests:
    def __init__(
        self,
        app: ASGIApp,
        metrics: Metrics,
        log: RequestLog,
        recorder: Recorder | None,
        routes: Sequence[BaseRoute],
    ) -> None:
        self.app = app
        self._metrics, self._key_metrics = metrics.requests, metrics.keys
        self._log = log
        self._recorder = recorder
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        ctx = scope[CONTEXT_KEY] = RequestContext(_request_id(scope))
        status, ended = 500, False

        async def watch_receive() -> Message:
            nonlocal status, ended
            message = await receive()
            if message["type"] == "http.disconnect" and not ended:
                status, ended = CLIENT_LEFT, True
            return message

        def watch_send(message: Message) -> Awaitable[None]:
            nonlocal status, ended
            if not ended:
                if message["type"] == "http.response.start":
                    status = message["status"]
                    MutableHeaders(scope=message)[_ID_HEADER] = ctx.id
                else:
                    ended = not message.get("more_body", False)
            return send(message)

        token = current.set(ctx)
        self._metrics.started()
        try:
            await self.app(scope, watch_receive, watch_send)
        finally:
            current.reset(token)
            self._finish(scope, ctx, status if ended else 500)

    def _finish(self, scope: Scope, ctx: RequestContext, status: int) -> None:
        seconds = time.perf_counter() - ctx.started_at
        route = self._route(scope)
        if ctx.error is not None:
            if status == 200:  # A stream that ended in an error event.
                status = ctx.error.status
            if ctx.error.reason:
                self._metrics.refused(ctx.error.reason)
        self._metrics.finished(route, status, seconds)
        ctx.when_done(partial(self._report, scope, ctx, route, status, seconds))

    def _report(
        self, scope: Scope, ctx: RequestContext, route: str, status: int, seconds: float
    ) -> None:
        if ctx.background is not None and ctx.error is not None:  # It failed after its 200.
            status = ctx.error.status
        if ctx.key_name is not None and route not in PROBES:
            self._count_for_key(ctx.key_name, ctx, status)
        self._log.write(scope, ctx, route, status, seconds)
        if self._recorder is not None:
            self._recorder.finish(ctx, route, status)

    def _count_for_key(self, name: str, ctx: RequestContext, status: int) -> None:
        usage = ctx.usage or Usage()
        if ctx.background is not None and ctx.background.cancelling():
            status = CLIENT_LEFT
        self._key_metrics.finished(name, _outcome(status), usage.prompt_tokens, usage.output_tokens)

    def _route(self, scope: Scope) -> str:
        """The route's pattern, never the client's path, which would make labels unbounded."""
        route = scope.get("route")
        if route is None:  # Refused before it was routed, or not found.
            route = next((r for r in self._routes if r.matches(scope)[0] != Match.NONE), None)
        return getattr(route, "path", "other")


def _outcome(status: int) -> Outcome:
    if status < 400:
        return "completed"
    return _OUTCOMES.get(status, "invalid" if status < 500 else "failed")


def _request_id(scope: Scope) -> str:
    """The client's id if safe, or a new one. vLLM reads the header, so it is replaced too."""
    headers = MutableHeaders(scope=scope)
    given = headers.get(_ID_HEADER)
    if given is not None and _PLAIN_ID.fullmatch(given):
        return given
    generated = uuid.uuid4().hex
    if given is not None:
        headers[_ID_HEADER] = generated
    return generated
