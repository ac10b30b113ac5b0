"""Notice an engine that is dead, or that has work and finishes no step."""

import asyncio
import logging
import os
from typing import Literal

from vllm import AsyncLLMEngine, envs

logger = logging.getLogger(__name__)

_TICK = 0.25
_STEP_TIMEOUT = "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"


def warm_up_timeout(stall_timeout: int) -> int:
    """The first steps may compile kernels, so they get as long as a load does."""
    return max(stall_timeout, int(envs.VLLM_ENGINE_READY_TIMEOUT_S))


def extend_step_timeout(stall_timeout: int) -> None:
    """With worker processes, vLLM ends a step after 300 s, before `watch` would."""
    # The margin lets `watch` come first, as its message names the flag to raise.
    os.environ.setdefault(_STEP_TIMEOUT, str(warm_up_timeout(stall_timeout) + 60))
    if (given := os.environ[_STEP_TIMEOUT]).isdecimal() and int(given) < stall_timeout:
        logger.warning(
            "%s=%s can end a step before --stall-timeout %d does. Unset it.",
            _STEP_TIMEOUT,
            given,
            stall_timeout,
        )


async def ping(client: AsyncLLMEngine) -> None:
    """Wait for each engine core's answer. It answers between steps, even in a long prefill."""
    await client.engine_core.get_supported_tasks_async()


async def watch(client: AsyncLLMEngine, stall_timeout: int) -> Literal["dead", "stalled"]:
    """Return only when the engine has failed."""
    answer: asyncio.Task[None] | None = None
    waited = 0.0
    try:
        while not client.errored:
            if answer is not None and answer.done():
                answer.exception()  # A ping fails only if the engine died; `errored` says so.
                answer = None
            # A ping that was sent must be answered, even if its clients have left by then.
            if answer is None and client.get_num_unfinished_requests():
                answer, waited = asyncio.create_task(ping(client)), 0
            if answer is not None and waited >= stall_timeout:
                return "stalled"
            await asyncio.sleep(_TICK)
            waited += _TICK  # By the clock, a paused gateway would look like a stalled engine.
        return "dead"
    finally:
        if answer is not None and not answer.cancel():
            answer.exception()
