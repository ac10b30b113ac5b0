"""Follow the task in which vLLM makes a background response, and give it a final status.

If that task raises, vLLM 0.32 to 0.36 leave the response `queued`. If it raises or is cancelled,
they leave its streams open for ever.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel
from vllm.entrypoints.openai.responses.protocol import ResponsesResponse

from ... import request_context
from ...errors import RequestError
from ...request_context import RequestContext
from ...utils.text import printable
from .team_responses import PerTeam

Explain = Callable[[RequestContext, BaseException | None], RequestError]

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_MAX_MESSAGE_CHARS = 500


class _LastEvent(BaseModel):
    type: Literal["response.failed", "response.incomplete"]
    sequence_number: int
    response: ResponsesResponse


def follow_background_responses(handler: Any, explain: Explain) -> None:
    """`explain` says why a request failed, from its exception if it has one."""
    handler.background_tasks = _Tasks(handler, explain)
    handler.responses_background_stream_generator = partial(_stream, handler)


class _Tasks(PerTeam):
    def __init__(self, handler: Any, explain: Explain) -> None:
        super().__init__()
        self._handler, self._explain = handler, explain

    def __setitem__(self, name: str, task: asyncio.Task[Any]) -> None:
        super().__setitem__(name, task)
        if (ctx := request_context.current.get()) is not None:
            ctx.background = task
            # A callback, because a task that is cancelled before it starts runs none of its code.
            task.add_done_callback(partial(self._end, ctx, self._handler.response_store[name]))

    def _end(self, ctx: RequestContext, queued: Any, task: asyncio.Task[Any]) -> None:
        raised = None if task.cancelled() else task.exception()
        stored = self._handler.response_store[queued.id]
        # vLLM puts a finished response in the place of the queued one.
        if queued.status != "cancelled" and (stored is queued or raised is not None):
            error = ctx.error = self._explain(ctx, raised)
            queued.status = "failed"
            queued.error = {
                "code": "invalid_prompt" if error.status < 500 else "server_error",
                "message": printable(error.message[:_MAX_MESSAGE_CHARS]),
            }
        if queued.status != "queued" and queued.id in self._handler.event_store:
            events, arrival = self._handler.event_store[queued.id]
            _end_stream(events, arrival, queued)


def _end_stream(events: Any, arrival: asyncio.Event, response: Any) -> None:
    if not _has_ended(events):
        # OpenAI's API has no event for a cancelled response.
        kind: Any = "response.failed" if response.status == "failed" else "response.incomplete"
        events.append(_LastEvent(type=kind, sequence_number=len(events), response=response))
        arrival.set()


def _has_ended(events: Any) -> bool:
    return bool(events) and events[-1].type in _LAST_EVENTS


async def _stream(handler: Any, name: str, starting_after: int | None = None) -> AsyncIterator[Any]:
    """vLLM's own never ends after a failure, or for a client that has seen the last event."""
    if name not in handler.event_store:
        message = (
            "That response has no events. Create it with background and stream, or drop stream."
        )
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
    # The stream that made the response ends as any other: with an error event, or a status.
    if (ctx := request_context.current.get()) is not None and ctx.error is not None:
        raise ctx.error
