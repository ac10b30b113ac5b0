"""`--record`: choose the requests to record, and hand each to the writer when it ends."""

import random
import time

from starlette.datastructures import Headers

from ..request_context import RequestContext
from .format import Transcript
from .writer import RecordWriter

HEADER = "x-draftgate-record"


class Recorder:
    def __init__(self, writer: RecordWriter, sample_rate: float, model: str) -> None:
        self._writer, self._sample_rate, self._model = writer, sample_rate, model

    def begin(self, ctx: RequestContext, headers: Headers, body: bytes) -> None:
        # Any value but "on" opts out, so that a misspelling records nothing.
        allowed = all(value.strip().lower() == "on" for value in headers.getlist(HEADER))
        if allowed and random.random() < self._sample_rate:
            ctx.transcript = Transcript(body, time.time() - (time.perf_counter() - ctx.started_at))

    def finish(self, ctx: RequestContext, route: str, status: int) -> None:
        if ctx.transcript is None or (usage := ctx.usage) is None:  # The engine never saw it.
            return
        first = usage.first_token_at
        fields = {
            "id": ctx.id,
            "route": route,
            "status": status,
            "key_name": ctx.key_name,
            "target": self._model,
            "adapter": ctx.adapter,
            "seconds": round(time.perf_counter() - ctx.started_at, 4),
            "first_token_seconds": first and round(first - ctx.started_at, 4),
            "decode_steps": usage.decode_steps,
            "decode_tokens": usage.decode_tokens,
            "verified_tokens": usage.verified_tokens,
            "accepted_tokens": usage.accepted_tokens,
        }
        self._writer.put(ctx.transcript, fields)
