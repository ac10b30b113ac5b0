"""The gateway against `vllm serve`, on an 8B model with random weights.

A step takes as long as with real weights, but the drafter is never right. So both servers run the
same K: with no prediction the ratio shows what Draftgate costs, and with one what the lookup gains.
"""

import asyncio
import contextlib
import logging
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ....config import Deployment
from ....config.export import with_drafter
from ....utils.hardware import GIB
from ....workloads import Prompt
from ...launch.launcher import Gateway
from ..race import SpeedRatio, race_result, run_wave
from ..report import StageResult
from ..servers import Servers
from . import eight_b

logger = logging.getLogger(__name__)

CONCURRENCIES, TURNS = (1, 16, 128), 10
_PROMPT_TOKENS, _ANSWER_TOKENS = 64, 64
# For two servers, each with 19 GiB of weights, its cache and its graphs.
MIN_GPU_BYTES = 64 * GIB
_ENGINE = {
    "load_format": "dummy",
    "max_model_len": 1024,
    "max_num_seqs": max(CONCURRENCIES),
    "kv_cache_memory_bytes": 5 * GIB,
    "gpu_memory_utilization": 0.3,
}


async def race(servers: Servers, folder: Path, turns: int) -> StageResult:
    target, drafter = eight_b.write_pair(folder)
    head = {"method": "dspark", "model": str(drafter), "num_speculative_tokens": eight_b.BLOCK}
    fixed = Deployment.model_validate({"model": str(target), "drafter": head, "engine": _ENGINE})
    steered = with_drafter(fixed, num_speculative_tokens="auto", lookup="request")
    async with contextlib.AsyncExitStack() as stack:
        starts = servers.gateway("8b", steered, admin=True), servers.stock_vllm(fixed, {})
        tasks = [asyncio.create_task(stack.enter_async_context(start)) for start in starts]
        try:
            gateway, stock = await asyncio.gather(*tasks)
        finally:  # If one start fails, the other must not outlive this stage.
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        await gateway.speculation(pin=eight_b.BLOCK)
        ratios = [one for n in CONCURRENCIES for one in await _ratios(gateway, stock, n, turns)]
        accepted = (await gateway.speculation())["lookup"]["accepted"]["prediction"]
    result = race_result(ratios, eight_b.BLOCK)
    if not accepted and result.verdict == "passes":
        message = f"{result.message} But no token of a prediction was accepted."
        return replace(result, verdict="inconclusive", message=message)
    return result


async def _ratios(
    gateway: Gateway, stock: Gateway, concurrency: int, turns: int
) -> list[SpeedRatio]:
    """With no prediction, and with the gateway's own answer as the prediction."""
    speeds: dict[tuple[bool, str], list[float]] = {}
    for turn in range(turns + 1):  # Turn 0 only warms both servers up.
        logger.info("Racing at concurrency %d, turn %d of %d.", concurrency, turn, turns)
        wave = [_prompt(seed) for seed in range(turn * concurrency, (turn + 1) * concurrency)]
        order = [("ours", gateway), ("stock", stock)][:: -1 if turn % 2 else 1]
        for predicted in (False, True):
            runs = {name: await run_wave(server, wave, _ANSWER_TOKENS) for name, server in order}
            for name, run in runs.items():
                speeds.setdefault((predicted, name), []).append(run.tokens_per_second)
            wave = _predicting(wave, [sample.text for sample in runs["ours"].samples])
    return [
        SpeedRatio.of(
            concurrency, speeds[with_it, "ours"][1:], speeds[with_it, "stock"][1:], with_it
        )
        for with_it in (False, True)
    ]


def _prompt(seed: int) -> Prompt:
    """Sampled, since a greedy answer would repeat itself. The seed gives the same answer again."""
    tokens = random.Random(seed).choices(range(2, eight_b.VOCABULARY_SIZE), k=_PROMPT_TOKENS)
    message = {"role": "user", "content": " ".join(map(eight_b.word, tokens))}
    options = {"temperature": 1, "seed": seed, "ignore_eos": True}
    return Prompt([message], f"prompt {seed}", extra=options, raw=True)


def _predicting(wave: Sequence[Prompt], answers: Sequence[str]) -> list[Prompt]:
    return [
        replace(prompt, extra={**prompt.extra, "prediction": {"type": "content", "content": text}})
        for prompt, text in zip(wave, answers, strict=True)
    ]
