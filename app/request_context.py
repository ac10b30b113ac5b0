"""The state of one HTTP request, shared by the middleware and the patches of vLLM's front end."""

import asyncio
import hashlib
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

from .errors import RequestError
from .keys.file import UNNAMED
from .recording.format import Transcript

# A team is the keys of one name, or one key that has no name, which its digest then identifies.
# It is None on a gateway with no keys, and for the gateway's own requests.
Team = str | bytes | None

# What is counted for each key and each kind of request.
DRAFTING_COUNTS = {
    "decode_steps": "Decode steps",
    "decode_tokens": "Tokens of decode steps",
    "verified_tokens": "Draft tokens verified",
    "accepted_tokens": "Draft tokens accepted",
    "lookup_accepted_tokens": "Accepted tokens that the lookup drafted",
    "prediction_accepted_tokens": "Accepted tokens that a prediction drafted",
}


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
    # Beam searches that have no result yet, and the tokens that their beams have made so far.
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
    # One of `request_kinds.KINDS`, at the latest once the engine has the request.
    kind: str | None = None
    # The sequences in the admission queue once this request's had joined them.
    in_flight: int = 0
    # False if the request opted out of recording and learning, or its key out of learning.
    may_record: bool = False
    key_learns: bool = True
    # Set if `--record` chose this request.
    transcript: Transcript | None = field(default=None, repr=False)
    # The token ids of `prediction`, or else of the gateway's hints for the lookup.
    prediction: list[int] | None = field(default=None, repr=False)
    hints: list[int] | None = field(default=None, repr=False)
    # None if the route needs no API key, or the request had no valid one.
    key_name: str | None = None
    key_digest: bytes = field(default=b"", repr=False)
    # The best priority that the key allows, and the priority that the engine was given.
    key_priority: int | None = None
    priority: int | None = None
    # The name of the request's LoRA adapter.
    adapter: str | None = None
    # The body's `cache_salt`, which divides the team's part of the caches further.
    cache_salt: str | None = field(default=None, repr=False)
    # The task of a background response, which outlives its HTTP request.
    background: asyncio.Task[object] | None = None

    def when_done(self, callback: Callable[[], None]) -> None:
        """Call `callback` now, or when the background task ends if one is still running."""
        if self.background is None or self.background.done():
            callback()
        else:
            self.background.add_done_callback(lambda _: callback())


# vLLM's handlers pass nothing from the middleware on to the engine, so this variable does.
current: ContextVar[RequestContext | None] = ContextVar("request_context", default=None)


def team_of(ctx: RequestContext | None) -> Team:
    if ctx is None:
        return None
    return ctx.key_digest if ctx.key_name == UNNAMED else ctx.key_name


def current_team() -> Team:
    return team_of(current.get())


def within(team: Team, name: str | None) -> str:
    """The team's own form of a name that a caller chose. No caller can make another team's.

    It is the same on every replica, so those that share a KV store still find each other's blocks.
    """
    return hashlib.sha256(ascii((team, name)).encode()).hexdigest()
