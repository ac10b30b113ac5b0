"""Run real speculative steps on concurrent requests, before any client depends on them."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import Iterator
from typing import Any

from vllm import SamplingParams
from vllm.inputs import tokens_input

from app.engine.statistics import step_counts
from app.engine.watchdog import ping
from app.metrics import Counts

logger = logging.getLogger(__name__)

# Any model goes on repeating these, so any drafter that fits it has tokens accepted.
_TEXTS = ("one, two, three, four, ", "The cat sat on the mat. ", "x = x + 1\n")
_PROMPT_TOKENS = 24
_OUTPUT_TOKENS = 8


class _Tally:
    """Stands in for vLLM's statistics loggers and ours."""

    def __init__(self) -> None:
        self.counts = Counts()

    def record(self, scheduler_stats: Any, iteration_stats: Any, *_: Any, **__: Any) -> None:
        self.counts.add(step_counts(scheduler_stats, iteration_stats))


async def warm_up(client: Any) -> None:
    drafts = client.vllm_config.speculative_config is not None
    length = max(1, min(_PROMPT_TOKENS, client.model_config.max_model_len // 2))
    tokenizer = client.renderer.tokenizer
    prompts = [
        tokenizer.encode(text * length)[:length] if tokenizer else [number] * length
        for number, text in enumerate(_TEXTS)
    ]
    with _unobserved(client) as counts:
        await _generate(client, prompts)
        verified, accepted = counts.verified_tokens, counts.accepted_tokens
        if drafts and not verified:  # n-gram drafts only if the output repeats, so make it.
            token = prompts[0][-1]
            await _generate(client, [[token] * length] * 2, allowed_token_ids=[token])
    if not drafts:
        return
    if not counts.verified_tokens:
        logger.warning(
            "Warm-up: the drafter proposed nothing, even for a token repeated %d times. "
            "Check its settings, and watch draftgate_tokens_per_step.",
            length,
        )
    elif not accepted:
        logger.warning(
            "Warm-up: no draft token was accepted on text that only repeats itself. "
            "Check that the drafter was made for this model, and watch draftgate_acceptance_rate."
        )
    else:
        logger.info("Warm-up: %d of %d draft tokens were accepted.", accepted, verified)


async def _generate(client: Any, prompts: list[list[int]], **options: Any) -> None:
    async def finish(number: int, tokens: list[int]) -> None:
        room = client.model_config.max_model_len - len(tokens)
        # The last is sampled, and each is longer than the one before, so the batch shrinks to one.
        parameters = SamplingParams(
            temperature=0.5 if number == len(prompts) - 1 else 0,
            max_tokens=min(_OUTPUT_TOKENS + 2 * number, room),
            ignore_eos=True,
            **options,
        )
        name = f"warm-up-{uuid.uuid4().hex}"
        prompt = tokens_input(tokens, cache_salt=name)  # No client gets a hit.
        async for _ in client.generate(prompt, parameters, name):
            pass

    await asyncio.gather(*(finish(number, tokens) for number, tokens in enumerate(prompts)))
    await ping(client)  # The last step's statistics come before the answer.


@contextlib.contextmanager
def _unobserved(client: Any) -> Iterator[Counts]:
    """Out of the exported figures, and free of the operator's limit on queued tokens."""
    manager, scheduler, tally = client.logger_manager, client.scheduler_config, _Tally()
    kept = manager.stat_loggers, scheduler.max_num_queued_tokens
    manager.stat_loggers, scheduler.max_num_queued_tokens = [tally], None
    try:
        yield tally.counts
    finally:
        manager.stat_loggers, scheduler.max_num_queued_tokens = kept
