"""Give a request's context the task in which vLLM makes its background response."""

import asyncio
from typing import Any

from .... import request_context


class _Tasks(dict[str, asyncio.Task[Any]]):
    def __setitem__(self, name: str, task: asyncio.Task[Any]) -> None:
        super().__setitem__(name, task)
        if (ctx := request_context.current.get()) is not None:
            ctx.background = task


def follow_background_responses(handler: Any) -> None:
    handler.background_tasks = _Tasks(handler.background_tasks)
