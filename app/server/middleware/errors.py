"""Turn every failure of an inner handler into one well-formed error.

vLLM begins a stream before the engine has seen the prompt. So the response is buffered until the
engine has accepted the request, and a request that the engine rejects gets an HTTP error status.
"""

from collections import deque
from collections.abc import Awaitable
from typing import Protocol

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...errors import RequestError
from ...request_context import RequestContext
from ..error_response import error_event, error_response, read_error
from ..scope import context_of, is_stream

_ERROR_EVENTS = (b'data: {"error"', b"event: error\n")


class Explainer(Protocol):
    def hidden_cause(self, ctx: RequestContext) -> RequestError: ...
    def explain(self, error: BaseException) -> RequestError: ...


class ShapeErrors:
    def __init__(self, app: ASGIApp, explainer: Explainer) -> None:
        self.app = app
        self._explainer = explainer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        response = _ResponseFilter(scope, receive, send, self._explainer)
        try:
            await self.app(scope, receive, response.send)
        except Exception as error:
            await response.fail(self._explainer.explain(error))
        finally:
            context_of(scope).on_admitted = None


class _ResponseFilter:
    def __init__(self, scope: Scope, receive: Receive, send: Send, explainer: Explainer) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._explainer = explainer
        self._ctx = context_of(scope)
        self._start: Message = {}
        self._buffered: deque[Message] = deque()
        self._is_stream = self._started = self._ended = False

    def send(self, message: Message) -> Awaitable[None]:
        """Not `async`: most calls only pass a stream's chunk on, and so save a coroutine."""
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
            await self.fail(self._ctx.error or read_error(500, body.partition(b"data:")[2]))
        elif self._started and not self._buffered:
            self._ended = last
            await self._send(message)
        elif self._start["status"] >= 400:
            self._buffered.append(message)
            if last:
                whole = b"".join(part.get("body", b"") for part in self._buffered)
                await self.fail(read_error(self._start["status"], whole))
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
        # On /v1/responses, vLLM fails to write a failed sequence's event, and reports that instead.
        if error.status == 500 or (self._ctx.usage is not None and self._ctx.usage.failed):
            error = self._explainer.hidden_cause(self._ctx)
        self._ctx.error = error
        if not self._started:
            response = error_response(self._scope, error, self._start.get("headers", ()))
            await response(self._scope, self._receive, self._send)
        elif self._is_stream:
            await self._send(
                {"type": "http.response.body", "body": error_event(self._scope, error)}
            )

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
