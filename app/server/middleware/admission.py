"""Reject a request as early as possible if it is over a limit, or the gateway is not ready."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ...config.deployment import Server
from ...errors import RequestError
from ...recording.recorder import Recorder
from ...request_context import RequestContext
from ..admission_queue import AdmissionQueue
from ..estimate import count_of, estimate_tokens
from ..scope import PROBES, PROMPT_FIELDS, SHARE_KEY, context_of, route_path, takes_a_slot
from .body import BodyReader, is_json


class Admit:
    """Reserves one queue slot before the body is read, so that rejecting a request is cheap."""

    def __init__(
        self,
        app: ASGIApp,
        queue: AdmissionQueue,
        limits: Server,
        not_ready_error: Callable[[], RequestError | None],
    ) -> None:
        self.app = app
        self._queue = queue
        self._bodies = BodyReader(limits)
        self._not_ready_error = not_ready_error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or route_path(scope) in PROBES:
            await self.app(scope, receive, send)
            return
        if error := self._not_ready_error():
            raise error
        ctx = context_of(scope)
        self._queue.reserve(ctx, int(takes_a_slot(scope)))
        try:
            if replay := await self._bodies.read(ctx, Headers(scope=scope), receive):
                await self.app(scope, replay, send)
        finally:
            ctx.when_done(partial(self._release, ctx))

    def _release(self, ctx: RequestContext) -> None:
        self._queue.reserve(ctx, 0)
        self._bodies.reserve(ctx, 0)


class CountSequences:
    """Reserves a slot for each sequence of a request: `n` times its prompts.

    It is a dependency of every route, so FastAPI has parsed the JSON but not yet validated it.
    """

    def __init__(self, queue: AdmissionQueue, limits: Server, recorder: Recorder | None) -> None:
        self._queue = queue
        self._limits = limits
        self._recorder = recorder

    async def __call__(self, request: Request) -> None:
        fields = PROMPT_FIELDS.get(route_path(request.scope))
        if fields is None or not is_json(request.headers) or not await request.body():
            return
        body = await request.json()
        if not isinstance(body, dict):
            return
        n = count_of(body.get("n")) or 1
        prompts = max(1, sum(_count_prompts(body.get(field)) for field in fields))
        if n > (limit := self._limits.max_n):
            message = f"n is at most {limit} on this server (--max-n). Ask for fewer answers."
            raise RequestError(400, message, "n", "n")
        if prompts > (limit := self._limits.max_prompts):
            message = (
                f"A request holds at most {limit} prompts (--max-prompts). Send fewer at once."
            )
            raise RequestError(400, message, fields[0], "prompts")
        ctx = context_of(request.scope)
        if (share := request.scope.get(SHARE_KEY)) is not None:
            tokens = estimate_tokens(await request.body(), body, n * prompts)
            share.quota.reserve(share, n * prompts, tokens)
        self._queue.reserve(ctx, n * prompts)
        ctx.prompts_left = prompts
        if isinstance(salt := body.get("cache_salt"), str):
            ctx.cache_salt = salt
        if self._recorder is not None:
            self._recorder.begin(ctx, request.headers, await request.body())


def _count_prompts(prompts: Any) -> int:
    """A list of numbers is one prompt, as token ids."""
    if isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list):
        return len(prompts)
    return int(bool(prompts))
