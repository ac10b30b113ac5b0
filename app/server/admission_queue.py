"""Whether the gateway accepts requests now, and how many sequences it has admitted."""

from typing import Literal

from ..errors import RequestError
from ..request_context import RequestContext

Phase = Literal["starting", "ready", "stopping"]
_NOT_READY = {
    "starting": "The model is still loading. Send the request again shortly.",
    "stopping": "The server is shutting down. Send the request again, or to another server.",
}


class AdmissionQueue:
    def __init__(self, limit: int) -> None:
        self.phase: Phase = "starting"
        self.limit = limit
        self.length = 0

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
                f"The request asks for {sequences} answers, and the queue holds {self.limit}. "
                "Split it into smaller requests.",
                reason="n",
            )
        if length > self.limit:
            raise RequestError(
                503,
                f"The queue is full, at its limit of {self.limit}. Send the request again shortly.",
                reason="queue",
            )
        self.length, ctx.queue_slots = length, sequences
