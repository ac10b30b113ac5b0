"""Refuse a request, as early as can be, that is over a limit or comes at the wrong time."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import Request
from pydantic import TypeAdapter, ValidationError
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ...config.deployment import Server
from ...errors import RequestError
from ...request_context import RequestContext
from ..admission_queue import AdmissionQueue
from ..scope import ADMIN, PROBES, exchange_of, route_path
from .body import Bodies, is_json

_WHOLE = TypeAdapter(int)  # As lenient as vLLM's own reading, which takes "2" and 2.0.
# The routes that generate, and the fields that may hold several prompts.
_PROMPT_FIELDS = {
    "/v1/completions": ("prompt", "prompt_embeds"),
    "/v1/chat/completions": (),
    "/v1/chat/completions/batch": ("messages",),
    "/v1/responses": (),
    "/v1/messages": (),
}


class Admit:
    """Takes one place in the queue before the body is read, so that a refusal costs nothing."""

    def __init__(
        self,
        app: ASGIApp,
        gate: AdmissionQueue,
        limits: Server,
        closed: Callable[[], RequestError | None],
    ) -> None:
        self.app = app
        self._gate = gate
        self._bodies = Bodies(limits)
        self._closed = closed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or route_path(scope) in PROBES:
            await self.app(scope, receive, send)
            return
        if refusal := self._closed():
            raise refusal
        ctx = exchange_of(scope)
        # An operator needs the admin route most when the queue is full.
        queues = scope["method"] not in ("GET", "HEAD") and route_path(scope) != ADMIN
        self._gate.hold(ctx, int(queues))
        try:
            if replay := await self._bodies.read(ctx, Headers(scope=scope), receive):
                await self.app(scope, replay, send)
        finally:
            ctx.when_done(partial(self._release, ctx))

    def _release(self, ctx: RequestContext) -> None:
        self._gate.hold(ctx, 0)
        self._bodies.hold(ctx, 0)


class CountSequences:
    """A dependency of every route. FastAPI has parsed the JSON by then, but not validated it."""

    def __init__(self, gate: AdmissionQueue, limits: Server) -> None:
        self._gate = gate
        self._limits = limits

    async def __call__(self, request: Request) -> None:
        fields = _PROMPT_FIELDS.get(route_path(request.scope))
        if fields is None or not is_json(request.headers) or not await request.body():
            return
        body = await request.json()
        if not isinstance(body, dict):
            return
        answers = 1
        with contextlib.suppress(ValidationError):
            answers = max(1, _WHOLE.validate_python(body.get("n") or 1))
        prompts = max(1, sum(_count(body.get(field)) for field in fields))
        if answers > (most := self._limits.max_n):
            message = f"n is at most {most} on this server (--max-n). Ask for fewer answers."
            raise RequestError(400, message, "n", "n")
        if prompts > (most := self._limits.max_prompts):
            message = f"A request holds at most {most} prompts (--max-prompts). Send fewer at once."
            raise RequestError(400, message, fields[0], "prompts")
        ctx = exchange_of(request.scope)
        self._gate.hold(ctx, answers * prompts)
        ctx.prompts_left = prompts
        if isinstance(salt := body.get("cache_salt"), str):
            ctx.cache_salt = salt


def _count(prompts: Any) -> int:
    """A list of numbers is one prompt, as token ids."""
    if isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list):
        return len(prompts)
    return int(bool(prompts))
