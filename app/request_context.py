"""One HTTP request and its answer: what `api` and `engine` tell each other about it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from .errors import RequestError


@dataclass(slots=True)
class Usage:
    """Summed over the request's sequences."""

    prompt_tokens: int = 0
    output_tokens: int = 0
    first_token_at: float | None = None
    decode_steps: int = 0
    decode_tokens: int = 0
    # vLLM reports these only for a sequence that the engine core itself ended.
    verified_tokens: int = 0
    accepted_tokens: int = 0
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    structured: bool = False
    searches_beams: bool = False
    failed: bool = False


@dataclass(slots=True)
class RequestContext:
    id: str
    started_at: float = field(default_factory=time.perf_counter)
    # Places held in the queue.
    sequences: int = 0
    # Bytes held of the budget for bodies.
    body_bytes: int = 0
    # Prompts that the engine has yet to take, and what to do when it has taken the last.
    prompts_left: int = 0
    on_admitted: Callable[[], Awaitable[None]] | None = None
    error: RequestError | None = None
    usage: Usage | None = None
    # The token ids of `prediction`.
    prediction: list[int] | None = field(default=None, repr=False)
    # Whose answers it may draw on.
    key_digest: bytes = field(default=b"", repr=False)
    cache_salt: str | None = field(default=None, repr=False)
    # The work of a background response, which goes on after the HTTP request.
    background: asyncio.Task[Any] | None = None

    def when_done(self, callback: Callable[[], None]) -> None:
        """For the HTTP request's end. It is called now, or when the background work ends."""
        if self.background is None or self.background.done():
            callback()
        else:
            self.background.add_done_callback(lambda _: callback())


# vLLM's handlers stand between the two sides, and pass nothing along.
current: ContextVar[RequestContext | None] = ContextVar("exchange", default=None)
