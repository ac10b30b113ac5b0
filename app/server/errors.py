"""Turn every failure of an inner handler into one well-formed error.

vLLM begins a stream before the engine has seen the prompt. So the response is buffered until the
engine has accepted the request, and a request that the engine rejects gets an HTTP error status.
"""

import json
from collections import deque
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Protocol

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..asgi import context_of, error_body, error_response, is_stream, route_path
from ..errors import RequestError
from ..request_context import RequestContext

_ERROR_EVENTS = (b'data: {"error"', b"event: error\n")
# The routes whose streams have named events and no [DONE].
_NAMED_EVENTS = ("/v1/messages", "/v1/responses")


class Explainer(Protocol):
    def hidden_cause(self, ctx: RequestContext) -> RequestError: ...
    def explain(self, error: BaseException) -> RequestError: ...


@dataclass
class ShapeErrors:
    app: ASGIApp
    explainer: Explainer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        response = _ResponseFilter(scope, receive, send, self.explainer)
        try:
            await self.app(scope, receive, response.send)
        except Exception as error:
            await response.fail(self.explainer.explain(error))
        finally:
            context_of(scope).on_admitted = None


class _ResponseFilter:
    """Holds one response back until its status is certain, and rewrites any error in it."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, explainer: Explainer) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._explainer = explainer
        self._ctx = context_of(scope)
        self._start: Message = {}
        self._buffered: deque[Message] = deque()
        self._is_stream = self._started = self._ended = False

    def send(self, message: Message) -> Awaitable[None]:
        """This is not `async`, which saves a coroutine for each chunk that is only passed on."""
        mid_stream = (
            self._started and not (self._ended or self._buffered) and message.get("more_body")
        )
        if mid_stream and not message.get("body", b"").startswith(_ERROR_EVENTS):
            return self._send(message)
        return self._inspect(message)

    async def _inspect(self, message: Message) -> None:
        if self._ended:
            return
        if message["type"] == "http.response.start":
            self._start = message
            self._is_stream = is_stream(message)
        body, last = message.get("body", b""), _is_last(message)
        if self._is_stream and body.startswith(_ERROR_EVENTS):
            await self.fail(self._ctx.error or _read_error(500, body.partition(b"data:")[2]))
        elif self._started and not self._buffered:
            self._ended = last
            await self._send(message)
        elif self._start["status"] >= 400:
            self._buffered.append(message)
            if last:
                whole = b"".join(part.get("body", b"") for part in self._buffered)
                await self.fail(_read_error(self._start["status"], whole))
        else:
            self._buffered.append(message)
            if last or not self._awaits_admission():
                await self._flush()
            else:
                self._ctx.on_admitted = self._flush

    async def fail(self, error: RequestError) -> None:
        if self._ended:
            return
        self._ended = True
        self._buffered.clear()
        # When a sequence fails on /v1/responses, vLLM raises as it builds the event that says so.
        # Its error is then about the event, and hides the real cause.
        if error.status == 500 or (self._ctx.usage is not None and self._ctx.usage.failed):
            error = self._explainer.hidden_cause(self._ctx)
        self._ctx.error = error
        if not self._started:
            response = error_response(self._scope, error, self._start.get("headers", ()))
            await response(self._scope, self._receive, self._send)
        elif self._is_stream:
            event = _error_event(self._scope, error)
            await self._send({"type": "http.response.body", "body": event})

    def _awaits_admission(self) -> bool:
        usage = self._ctx.usage
        generating = usage is not None and usage.first_token_at is not None
        return self._is_stream and self._ctx.prompts_left > 0 and not generating

    async def _flush(self) -> None:
        while self._buffered:
            message = self._buffered.popleft()
            self._started, self._ended = True, _is_last(message)
            await self._send(message)


def _is_last(message: Message) -> bool:
    return message["type"] != "http.response.start" and not message.get("more_body", False)


def _error_event(scope: Scope, error: RequestError) -> bytes:
    """The last event of a stream that fails after its headers were sent."""
    if route_path(scope).startswith(_NAMED_EVENTS):
        return b"event: error\ndata: " + error_body(error, typed=True) + b"\n\n"
    return b"data: " + error_body(error) + b"\n\ndata: [DONE]\n\n"


def _read_error(status: int, body: bytes) -> RequestError:
    """Parse an error body that vLLM, Starlette or a plug-in wrote."""
    try:
        outer = json.loads(body)
    except ValueError:
        outer = body.decode(errors="replace")
    fields = outer.get("error", outer.get("detail", outer)) if isinstance(outer, dict) else outer
    if not isinstance(fields, dict):
        return RequestError(status, str(fields) or "The request failed.")
    code, param = fields.get("code"), fields.get("param")
    return RequestError(
        code if isinstance(code, int) and 400 <= code <= 599 else status,
        str(fields.get("message", "The request failed.")),
        param if isinstance(param, str) else None,
    )
