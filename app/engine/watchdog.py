"""Notice an engine that is dead, or that has work and finishes no step."""

import asyncio
from typing import Any, Literal

_TICK = 0.25


async def ping(client: Any) -> None:
    """Every engine core answers between two steps, and a long prefill is many steps."""
    await client.engine_core.get_supported_tasks_async()


async def watch(client: Any, stall_timeout: int) -> Literal["dead", "stalled"]:
    """Return only when the engine has failed."""
    answer: asyncio.Task[None] | None = None
    waited = 0.0
    try:
        while not client.errored:
            if answer is not None and answer.done():
                answer.exception()  # It fails only with the engine, which `errored` tells.
                answer = None
            # Once asked, it must answer, even if the clients have given up by then.
            if answer is None and client.get_num_unfinished_requests():
                answer, waited = asyncio.create_task(ping(client)), 0
            if answer is not None and waited >= stall_timeout:
                return "stalled"
            await asyncio.sleep(_TICK)
            waited += _TICK  # Not the clock: a busy or paused gateway is not the engine's fault.
        return "dead"
    finally:
        if answer is not None and not answer.cancel():
            answer.exception()
