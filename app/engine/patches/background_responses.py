"""Follow the task in which vLLM makes a background response, and give it a final status.

vLLM 0.32 to 0.36 have no hook on that task. If it raises, they leave the response `queued`, and if
it raises or is cancelled, they leave its streams open for ever.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import TYPE_CHECKING

from pydantic import BaseModel
from vllm.entrypoints.openai.responses.protocol import ResponsesResponse

from ...asgi import client_message
from ...errors import RequestError
from ...request_context import RequestContext, current
from ...utils.text import printable
from .teams import PerTeam

if TYPE_CHECKING:
    from vllm.entrypoints.openai.responses.protocol import StreamingResponsesResponse as Event
    from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses

Explain = Callable[[RequestContext, BaseException | None], RequestError]

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class _LastEvent(BaseModel):
    type: str
    sequence_number: int
    response: ResponsesResponse


def follow_background_responses(handler: OpenAIServingResponses, explain: Explain) -> None:
    """`explain` says why a request failed, from its exception if it has one."""
    handler.background_tasks = _Tasks(handler, explain)
    handler.responses_background_stream_generator = partial(_stream, handler)


class _Tasks(PerTeam[asyncio.Task[object]]):
    """Replaces the dictionary in which vLLM stores each task, to learn when one starts."""

    def __init__(self, handler: OpenAIServingResponses, explain: Explain) -> None:
        super().__init__()
        self._handler, self._explain = handler, explain

    def __setitem__(self, name: str, task: asyncio.Task[object]) -> None:
        super().__setitem__(name, task)
        if (ctx := current.get()) is not None:
            ctx.background = task
            # A wrapper would not do: a task that is cancelled before it starts runs no code.
            task.add_done_callback(partial(self._end, ctx, self._handler.response_store[name]))

    def _end(
        self, ctx: RequestContext, queued: ResponsesResponse, task: asyncio.Task[object]
    ) -> None:
        raised = None if task.cancelled() else task.exception()
        stored = self._handler.response_store[queued.id]
        # vLLM puts a finished response in the place of the queued one.
        if queued.status != "cancelled" and (stored is queued or raised is not None):
            error = ctx.error = self._explain(ctx, raised)
            queued.status = "failed"
            queued.error = {
                "code": "invalid_prompt" if error.status < 500 else "server_error",
                "message": printable(client_message(error)),
            }
        if queued.status != "queued" and queued.id in self._handler.event_store:
            events, arrival = self._handler.event_store[queued.id]
            if not _has_ended(events):
                # OpenAI's API has no event for a cancelled response, so that ends as incomplete.
                kind = "response.failed" if queued.status == "failed" else "response.incomplete"
                events.append(_LastEvent(type=kind, sequence_number=len(events), response=queued))
                arrival.set()


def _has_ended(events: deque[Event]) -> bool:
    return bool(events) and events[-1].type in _LAST_EVENTS


async def _stream(
    handler: OpenAIServingResponses, name: str, starting_after: int | None = None
) -> AsyncIterator[Event]:
    """vLLM's generator never ends after a failure, or for a client that has seen the last event."""
    if name not in handler.event_store:
        message = "That response was not created with stream. Retrieve it without stream."
        raise RequestError(400, message, "stream")
    events, arrival = handler.event_store[name]
    position = 0 if starting_after is None else max(0, starting_after + 1)
    while position < len(events) or not _has_ended(events):
        if position < len(events):
            yield events[position]
            position += 1
        else:
            arrival.clear()
            await arrival.wait()
    # The request that created the response gets its failure as any stream does.
    if (ctx := current.get()) is not None and ctx.error is not None:
        raise ctx.error
