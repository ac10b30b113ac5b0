"""Give every request its context, and count, time, log and record it."""

import json
import math
import re
import time
from collections.abc import Awaitable, Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from http import HTTPMethod

from starlette.datastructures import MutableHeaders
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..asgi import CLIENT_LEFT, CONTEXT_KEY
from ..metrics import Metrics
from ..metrics.counts import ratio
from ..recording.recorder import Recorder
from ..request_context import RequestContext, current
from .headers import ID_HEADER, request_id, restore_from_baggage

# Behind a local proxy, uvicorn copies the address from X-Forwarded-For without validating it.
_ADDRESS = re.compile(r"[0-9a-fA-F.:]{2,45}")
# Any other value is quoted in a text line, so that it cannot pass for another field or line.
_PLAIN = re.compile(r"[\w.:/+=@{}-]+")


@dataclass
class RequestLog:
    """Writes a line for each request. A client chooses only its id and its adapter's name."""

    log_format: str | None  # With None, nothing is written.
    model: str
    unlogged_routes: Collection[str] = ()

    def write(
        self, scope: Scope, ctx: RequestContext, route: str, status: int, seconds: float
    ) -> None:
        if self.log_format is None or route in self.unlogged_routes:
            return
        address = (scope.get("client") or [""])[0]
        fields = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "request_id": ctx.id,
            "client": address if _ADDRESS.fullmatch(address) else None,
            "key_name": ctx.key_name,
            "method": scope["method"] if scope["method"] in HTTPMethod.__members__ else "other",
            "route": route,
            "status": status,
            "refusal": ctx.error and ctx.error.reason,
            "duration_ms": round(1000 * seconds, 1),
            **_usage(ctx, self.model),
        }
        if self.log_format == "json":
            line = json.dumps(fields)
        else:
            line = " ".join(f"{k}={_quoted(v)}" for k, v in fields.items() if v is not None)
        print(line)  # stdout goes through `utils.log_queue`, so this never blocks or raises.


@dataclass
class ObserveRequests:
    """The outermost middleware."""

    app: ASGIApp
    metrics: Metrics
    log: RequestLog
    recorder: Recorder | None
    routes: Sequence[BaseRoute]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        restore_from_baggage(scope)
        ctx = scope[CONTEXT_KEY] = RequestContext(request_id(scope))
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
                    MutableHeaders(scope=message)[ID_HEADER] = ctx.id
                else:
                    ended = not message.get("more_body", False)
            return send(message)

        token = current.set(ctx)
        self.metrics.requests.started()
        try:
            await self.app(scope, watch_receive, watch_send)
        finally:
            current.reset(token)
            self._finish(scope, ctx, status if ended else 500)

    def _finish(self, scope: Scope, ctx: RequestContext, status: int) -> None:
        seconds = time.perf_counter() - ctx.started_at
        route = self._route(scope)
        if ctx.error is not None:
            if status == 200:  # The stream ended in an error event.
                status = ctx.error.status
            if ctx.error.reason:
                self.metrics.requests.refused(ctx.error.reason)
        self.metrics.requests.finished(route, status, seconds)
        ctx.when_done(partial(self._report, scope, ctx, route, status, seconds))

    def _report(
        self, scope: Scope, ctx: RequestContext, route: str, status: int, seconds: float
    ) -> None:
        if ctx.background is not None and ctx.error is not None:  # It failed after its 200.
            status = ctx.error.status
        self.metrics.finished(ctx, status)
        self.log.write(scope, ctx, route, status, seconds)
        if self.recorder is not None:
            self.recorder.finish(ctx, route, status)

    def _route(self, scope: Scope) -> str:
        """The route's pattern, never the client's path, which would make labels unbounded."""
        route = scope.get("route")
        if route is None:  # The request was refused before it was routed, or has no route.
            route = next((r for r in self.routes if r.matches(scope)[0] != Match.NONE), None)
        return getattr(route, "path", "other")


def _quoted(value: object) -> object:
    return json.dumps(value) if isinstance(value, str) and not _PLAIN.fullmatch(value) else value


def _usage(ctx: RequestContext, model: str) -> dict[str, object]:
    if (usage := ctx.usage) is None:
        return {}
    first = usage.first_token_at
    return {
        "model": ctx.adapter[:256] if ctx.adapter else model,
        "kind": ctx.kind,
        "priority": ctx.priority,
        "first_token_ms": first and round(1000 * (first - ctx.started_at), 1),
        "prompt_tokens": usage.prompt_tokens,
        "output_tokens": usage.output_tokens,
        "tokens_per_step": _rounded(ratio(usage.decode_tokens, usage.decode_steps)),
        "acceptance_rate": _rounded(ratio(usage.accepted_tokens, usage.verified_tokens)),
    }


def _rounded(value: float) -> float | None:
    return None if math.isnan(value) else round(value, 3)
