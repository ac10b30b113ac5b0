"""Refuse a request as early as possible if the gateway is not ready, or it is over a limit."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from fastapi import Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ..asgi import PROBES, PROMPT_FIELDS, SHARE_KEY, context_of, route_path, takes_a_slot
from ..config.deployment import Server
from ..errors import RequestError
from ..keys.quota import count_of, estimate_tokens
from ..recording.recorder import Recorder, allows_recording
from ..request_context import RequestContext
from ..request_kinds import declared_kind
from .body import BodyReader, is_json

_NOT_READY = {
    "starting": "The model is still loading. Send the request again shortly.",
    "stopping": "The server is shutting down. Send the request again, or to another server.",
}


@dataclass
class AdmissionQueue:
    """Whether the gateway accepts requests now, and how many sequences it has admitted."""

    limit: int
    length: int = 0
    phase: Literal["starting", "ready", "stopping"] = "starting"

    @property
    def not_ready_error(self) -> RequestError | None:
        if self.phase == "ready":
            return None
        return RequestError(503, _NOT_READY[self.phase], reason="not_ready")

    def reserve(self, ctx: RequestContext, sequences: int) -> None:
        """Set the request's reservation to one slot for each sequence. 0 releases it."""
        length = self.length + sequences - ctx.queue_slots
        if sequences > self.limit:
            raise RequestError(
                400,
                f"The request asks for {sequences} answers, but the queue holds at most "
                f"{self.limit}. Split it into smaller requests.",
                reason="n",
            )
        if length > self.limit:
            raise RequestError(
                503,
                f"The queue is full, at its limit of {self.limit}. Send the request again shortly.",
                reason="queue",
            )
        self.length, ctx.queue_slots = length, sequences


@dataclass
class Admit:
    """Reserves one queue slot before the body is read, so that refusing a request is cheap."""

    app: ASGIApp
    queue: AdmissionQueue
    bodies: BodyReader
    not_ready_error: Callable[[], RequestError | None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or route_path(scope) in PROBES:
            await self.app(scope, receive, send)
            return
        if error := self.not_ready_error():
            raise error
        ctx = context_of(scope)
        self.queue.reserve(ctx, int(takes_a_slot(scope)))
        try:
            if replay := await self.bodies.read(ctx, Headers(scope=scope), receive):
                await self.app(scope, replay, send)
        finally:
            ctx.when_done(partial(self._release, ctx))

    def _release(self, ctx: RequestContext) -> None:
        self.queue.reserve(ctx, 0)
        self.bodies.reserve(ctx, 0)


@dataclass(eq=False)  # FastAPI hashes a dependency.
class CountSequences:
    """Reserves a slot for each sequence of a request: `n` times its prompts.

    It is a dependency of every route, so FastAPI has parsed the JSON but not yet validated it.
    """

    queue: AdmissionQueue
    limits: Server
    recorder: Recorder | None

    async def __call__(self, request: Request) -> None:
        fields = PROMPT_FIELDS.get(route_path(request.scope))
        if fields is None or not is_json(request.headers) or not (raw := await request.body()):
            return
        body = await request.json()
        if not isinstance(body, dict):
            return
        n = count_of(body.get("n")) or 1
        prompts = max(1, sum(_count_prompts(body.get(field)) for field in fields))
        if n > (limit := self.limits.max_n):
            message = f"n is at most {limit} on this server (--max-n). Ask for fewer answers."
            raise RequestError(400, message, "n", "n")
        if prompts > (limit := self.limits.max_prompts):
            message = f"A request holds at most {limit} prompts (--max-prompts). Send fewer."
            raise RequestError(400, message, fields[0], "prompts")
        ctx, sequences = context_of(request.scope), n * prompts
        if (share := request.scope.get(SHARE_KEY)) is not None:
            share.quota.reserve(share, sequences, estimate_tokens(raw, body, sequences))
        self.queue.reserve(ctx, sequences)
        ctx.prompts_left, ctx.in_flight, ctx.kind = prompts, self.queue.length, declared_kind(body)
        if isinstance(salt := body.get("cache_salt"), str):
            ctx.cache_salt = salt
        ctx.may_record = allows_recording(request.headers)
        if self.recorder is not None:
            self.recorder.begin(ctx, raw)


def _count_prompts(prompts: object) -> int:
    """A list of numbers is one prompt, as token ids."""
    if isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list):
        return len(prompts)
    return int(bool(prompts))
