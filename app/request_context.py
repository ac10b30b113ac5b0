"""The state of one HTTP request, shared by `api` and `engine`."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from .errors import RequestError
from .recording.format import Transcript


@dataclass(slots=True)
class Usage:
    """Token counts, summed over the request's sequences."""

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
    # Beam searches that have no result yet, and the tokens that are counted in its place.
    open_searches: int = 0
    beam_tokens: int = 0
    failed: bool = False


@dataclass(slots=True)
class RequestContext:
    id: str
    started_at: float = field(default_factory=time.perf_counter)
    # Slots reserved in the admission queue, one for each sequence.
    queue_slots: int = 0
    # Bytes reserved under --max-total-body-bytes.
    body_bytes: int = 0
    # Prompts that the engine has not accepted yet. `on_admitted` runs after the last one.
    prompts_left: int = 0
    on_admitted: Callable[[], Awaitable[None]] | None = None
    error: RequestError | None = None
    usage: Usage | None = None
    # Set if `--record` chose this request.
    transcript: Transcript | None = field(default=None, repr=False)
    # The token ids of `prediction`.
    prediction: list[int] | None = field(default=None, repr=False)
    # None if no API key was needed or valid.
    key_name: str | None = None
    # The best priority that its key allows, and the one that the engine was then given.
    key_priority: int | None = None
    priority: int | None = None
    # The name of its LoRA adapter.
    adapter: str | None = None
    # Caches are divided by the key's name, or else by its digest, and further by the body's salt.
    key_digest: bytes = field(default=b"", repr=False)
    cache_salt: str | None = field(default=None, repr=False)
    # The task of a background response, which outlives its HTTP request.
    background: asyncio.Task[Any] | None = None

    def when_done(self, callback: Callable[[], None]) -> None:
        """Call `callback` now, or when the background task ends if one is still running."""
        if self.background is None or self.background.done():
            callback()
        else:
            self.background.add_done_callback(lambda _: callback())


# A context variable, because vLLM's handlers sit between `api` and `engine` and forward nothing.
current: ContextVar[RequestContext | None] = ContextVar("request_context", default=None)
