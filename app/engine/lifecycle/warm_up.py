"""Run real speculative steps on concurrent requests, before any client depends on them."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import uuid
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from vllm import AsyncLLMEngine, SamplingParams
from vllm.inputs import tokens_input

from ...metrics import Counts
from ..frontend.stats import step_counts
from .watchdog import ping

if TYPE_CHECKING:
    from vllm.v1.metrics.stats import IterationStats, SchedulerStats

logger = logging.getLogger(__name__)

# Any model goes on repeating these texts, so a drafter that fits it has tokens accepted.
_TEXTS = ("one, two, three, four, ", "The cat sat on the mat. ", "x = x + 1\n")
_PROMPT_TOKENS = 24
_OUTPUT_TOKENS = 8
_SHORT_PROMPT_TOKENS, _SHORT_OUTPUT_TOKENS = 2, 2


class _WarmUpStats:
    """Stands in for vLLM's statistics loggers and ours."""

    def __init__(self) -> None:
        self.counts = Counts()

    def record(
        self,
        scheduler_stats: SchedulerStats | None,
        iteration_stats: IterationStats | None,
        *_: object,
        **__: object,
    ) -> None:
        self.counts.add(step_counts(scheduler_stats, iteration_stats))


async def warm_up(client: AsyncLLMEngine, widths: Sequence[int], learns: bool) -> None:
    """Check that the drafter drafts, and run a step at each width that a steered engine may use."""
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
    with _unobserved(client):
        await _run_widths(client, widths, prompts[0][:_SHORT_PROMPT_TOKENS])
    if not drafts:
        return
    if not counts.verified_tokens:
        logger.warning(
            "Warm-up: the drafter proposed nothing, even for a token repeated %d times. "
            "Check its settings, and watch draftgate_tokens_per_step.",
            length,
        )
    # On the V2 runner n-gram and suffix always draft, even with no match.
    elif not (accepted or learns) and client.vllm_config.speculative_config.method not in (
        "ngram",
        "suffix",
    ):
        logger.warning(
            "Warm-up: no draft token was accepted on text that only repeats itself. "
            "Check that the drafter was made for this model, and watch draftgate_acceptance_rate."
        )
    else:
        logger.info("Warm-up: %d of %d draft tokens were accepted.", accepted, verified)


async def _run_widths(client: AsyncLLMEngine, widths: Sequence[int], prompt: list[int]) -> None:
    """Each width has graphs and kernels of its own, which must not first fail on a client."""
    call_cores = client.engine_core.call_utility_all_async
    # vLLM gives each data-parallel engine the next request while it has fewer than the others.
    prompts = [prompt] * client.vllm_config.parallel_config.data_parallel_size
    ran: list[int] = []
    for width in widths:
        await call_cores("draftgate_warm_up", width)
        try:
            await _generate(client, prompts, _SHORT_OUTPUT_TOKENS)
        except Exception:
            logger.error("Warm-up: a step with %d draft tokens failed.", width)
            raise
        if any(width in verified for verified in await call_cores("draftgate_warm_up", width)):
            ran.append(width)
    if widths:
        logger.info("Warm-up: steps ran with %s draft tokens.", ", ".join(map(str, ran)) or "no")


async def _generate(
    client: AsyncLLMEngine,
    prompts: list[list[int]],
    length: int = _OUTPUT_TOKENS,
    **options: object,
) -> None:
    async def finish(number: int, tokens: list[int]) -> None:
        room = client.model_config.max_model_len - len(tokens)
        # The last request is sampled. Each is longer than the one before, so the batch shrinks.
        parameters = SamplingParams(
            temperature=0.5 if number == len(prompts) - 1 else 0,
            max_tokens=min(length + 2 * number, room),
            ignore_eos=True,
            **options,
        )
        req_id = f"warm-up-{uuid.uuid4().hex}"
        prompt = tokens_input(tokens, cache_salt=req_id)  # No client may hit this prefix.
        async for _ in client.generate(prompt, parameters, req_id):
            pass

    await asyncio.gather(*(finish(number, tokens) for number, tokens in enumerate(prompts)))
    await ping(client)  # The last step's statistics arrive before the ping's answer.


@contextlib.contextmanager
def _unobserved(client: AsyncLLMEngine) -> Iterator[Counts]:
    """Keep requests out of the metrics and the limit on queued tokens. vLLM has no such option."""
    manager, scheduler, tally = client.logger_manager, client.scheduler_config, _WarmUpStats()
    kept = manager.stat_loggers, scheduler.max_num_queued_tokens
    manager.stat_loggers, scheduler.max_num_queued_tokens = [tally], None
    try:
        yield tally.counts
    finally:
        manager.stat_loggers, scheduler.max_num_queued_tokens = kept
