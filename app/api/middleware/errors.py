"""Every failure behind this middleware leaves it as one well-formed error.

vLLM begins a stream before the engine has seen the prompt. So a stream is held back until the
engine has taken it, and what the engine refuses gets a status of its own.
"""

from collections import deque
from collections.abc import Awaitable
from typing import Protocol

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...errors import RequestError
from ...request_context import RequestContext
from ..error_response import error_event, read_error, refusal
from ..scope import exchange_of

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
        answer = _Answer(scope, receive, send, self._explainer)
        try:
            await self.app(scope, receive, answer.send)
        except Exception as error:
            await answer.fail(self._explainer.explain(error))
        finally:
            exchange_of(scope).on_admitted = None


class _Answer:
    def __init__(self, scope: Scope, receive: Receive, send: Send, explainer: Explainer) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._explainer = explainer
        self._exchange = exchange_of(scope)
        self._start: Message = {}
        self._held: deque[Message] = deque()
        self._streams = self._begun = self._ended = False

    def send(self, message: Message) -> Awaitable[None]:
        """Not a coroutine of its own, since nearly every call is for the middle of a stream."""
        flowing = self._begun and not (self._ended or self._held) and message.get("more_body")
        if flowing and not message.get("body", b"").startswith(_ERROR_EVENTS):
            return self._send(message)
        return self._inspect(message)

    async def _inspect(self, message: Message) -> None:
        if self._ended:
            return
        if message["type"] == "http.response.start":
            self._start = message
            kinds = (value for name, value in message["headers"] if name == b"content-type")
            self._streams = next(kinds, b"").startswith(b"text/event-stream")
        body, last = message.get("body", b""), _is_last(message)
        if self._streams and body.startswith(_ERROR_EVENTS):
            await self.fail(self._exchange.error or read_error(500, body.partition(b"data:")[2]))
        elif self._begun and not self._held:
            self._ended = last
            await self._send(message)
        elif self._start["status"] >= 400:
            self._held.append(message)
            if last:
                whole = b"".join(held.get("body", b"") for held in self._held)
                await self.fail(read_error(self._start["status"], whole))
        else:
            self._held.append(message)
            if last or not self._waits_for_the_engine():
                await self._release()
            else:
                self._exchange.on_admitted = self._release

    async def fail(self, error: RequestError) -> None:
        if self._ended:
            return
        self._ended = True
        self._held.clear()
        if error.status == 500:
            error = self._explainer.hidden_cause(self._exchange)
        self._exchange.error = error
        if not self._begun:
            response = refusal(self._scope, error, self._start.get("headers", ()))
            await response(self._scope, self._receive, self._send)
        elif self._streams:
            await self._send(
                {"type": "http.response.body", "body": error_event(self._scope, error)}
            )

    def _waits_for_the_engine(self) -> bool:
        usage = self._exchange.usage
        generating = usage is not None and usage.first_token_at is not None
        return self._streams and self._exchange.prompts_left > 0 and not generating

    async def _release(self) -> None:
        while self._held:
            message = self._held.popleft()
            self._begun, self._ended = True, _is_last(message)
            await self._send(message)


def _is_last(message: Message) -> bool:
    return message["type"] != "http.response.start" and not message.get("more_body", False)
