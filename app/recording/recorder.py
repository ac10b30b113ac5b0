"""`--record`: choose the requests to record, and hand each to the writer when it ends."""

import random
import time
from dataclasses import dataclass
from pathlib import Path

from starlette.datastructures import Headers

from ..config.deployment import Server
from ..metrics import Metrics
from ..metrics.learning import LearningMetrics
from ..request_context import RequestContext
from .format import Transcript
from .writer import DROP_REASONS, RecordWriter

HEADER = "x-draftgate-record"


def allows_recording(headers: Headers) -> bool:
    """Any value but "on" opts out, so that a misspelling records nothing."""
    return all(value.strip().lower() == "on" for value in headers.getlist(HEADER))


@dataclass
class Recorder:
    writer: RecordWriter
    sample_rate: float
    model: str
    # It has the hash of the drafter's weights.
    learning: LearningMetrics

    @classmethod
    def from_settings(cls, settings: Server, metrics: Metrics) -> "Recorder | None":
        if settings.record is None:
            return None
        registry = metrics.registry
        folder = Path(settings.record).expanduser().absolute()
        writer = RecordWriter(folder, settings.record_max_bytes)
        registry.counter("records", "Requests recorded.", lambda: writer.written)
        registry.counter(
            "records_dropped",
            "Requests that were served, but could not be recorded.",
            lambda: {reason: writer.dropped[reason] for reason in DROP_REASONS},
            by="reason",
        )
        return cls(writer, settings.record_sample_rate, registry.labels["model"], metrics.learning)

    def begin(self, ctx: RequestContext, body: bytes) -> None:
        if ctx.may_record and random.random() < self.sample_rate:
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
            "kind": ctx.kind,
            "in_flight": ctx.in_flight,
            "target": self.model,
            "drafter_checkpoint": self.learning.checkpoint,
            "adapter": ctx.adapter,
            "seconds": round(time.perf_counter() - ctx.started_at, 4),
            "first_token_seconds": first and round(first - ctx.started_at, 4),
            "decode_steps": usage.decode_steps,
            "decode_tokens": usage.decode_tokens,
            "verified_tokens": usage.verified_tokens,
            "accepted_tokens": usage.accepted_tokens,
        }
        self.writer.put(ctx.transcript, fields)
