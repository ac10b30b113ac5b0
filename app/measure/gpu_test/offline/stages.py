"""Verify each trained method on tiny checkpoints, and race an 8B model with random weights."""

import asyncio
import contextlib
import os
import random
import re
from collections.abc import Collection
from dataclasses import replace
from functools import partial

import drafters

from ....config import Deployment
from ....config.export import with_drafter
from ....utils.hardware import GIB
from ....workloads import Prompt
from ...launch.launcher import Launcher
from ...verify.cases import VerifyOptions, cases_for, numbered
from ...verify.collect import CaseResults, collect_drafting, collect_reference
from ...verify.compare import Comparator
from ..harness import Harness
from ..race import Race, race_result
from ..report import StageResult
from . import eight_b
from .tiny_models import PAIRS, write_checkpoints

# Without VLLM_HOST_IP, vLLM finds its own address by looking for a route to the internet.
_VARIABLES = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
_REQUEST_TIMEOUT = 120

_TEXTS = ("abcd", "Hello there", "dcba dcba dcba", "x", "The quick brown fox", "aab", "42", "cc b")
_OPTIONS = VerifyOptions(requests=len(_TEXTS), concurrency=8, max_tokens=48, lookup=True)
_CASES = cases_for([replace(one, raw=True) for one in numbered("prompt", _TEXTS)], _OPTIONS)
# Given the cache's size, vLLM does not measure free memory, so several servers can start at once.
_TINY_ENGINE = {
    "max_model_len": 512,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": GIB // 4,
    "gpu_memory_utilization": 0.05,
}
# A GPU is tested in 16 bits, as it serves, because it uses other attention kernels for 32.
_ON_GPU, _ON_CPU = {"dtype": "bfloat16"}, {"dtype": "float32", "enforce_eager": True}
# A gateway's log shows these if it runs as one in production does.
_SIGNS = {"CUDA graphs": r"Graphs: +up to", "async scheduling": "SteeredAsyncScheduler"}

_RACE = Race(concurrencies=(1, 16, 128), turns=10, max_tokens=64, predictions=(False, True))
_RACE_PROMPT_TOKENS = 64
# This holds two servers, each with 19 GiB of weights, its cache and its graphs.
_RACE_GPU_BYTES = 64 * GIB
_RACE_ENGINE = {
    "load_format": "dummy",
    "max_model_len": 1024,
    "max_num_seqs": max(_RACE.concurrencies),
    "kv_cache_memory_bytes": 5 * GIB,
    "gpu_memory_utilization": 0.3,
}


class OfflineStages:
    def __init__(self, harness: Harness, turns: int | None) -> None:
        self._harness, self._gpu = harness, harness.report.has_gpu
        self._race = replace(_RACE, turns=turns or _RACE.turns)
        environ = {**_VARIABLES, **harness.environ}
        self._launcher = Launcher({}, environ, harness.time_limit / 2, _REQUEST_TIMEOUT)
        self._checkpoints = write_checkpoints(harness.logs / "checkpoints")
        # The answers of each target with no drafter. Three of the methods share one target.
        self._references: dict[str, asyncio.Task[CaseResults]] = {}

    async def run(self) -> None:
        # Most of a stage is the start of its servers, which keeps about one core busy.
        slots = asyncio.Semaphore(len(os.sched_getaffinity(0)))

        async def verify(method: str) -> None:
            async with slots:
                await self._harness.run(method, partial(self._verify, method))

        try:
            await asyncio.gather(*map(verify, PAIRS))
        finally:
            await _cancel(self._references.values())
        await self._harness.run("race", self._against_vllm)

    async def _verify(self, method: str) -> StageResult:
        if drafters.find(method).needs_v2_runner and not self._gpu:
            return StageResult.needs("a GPU's model runner")
        target, model = PAIRS[method]
        # The lookup is set explicitly, so that it stays on while K is pinned.
        drafter = {"method": method, "num_speculative_tokens": "auto", "lookup": "request"}
        drafter |= {"model": str(self._checkpoints / model)} if model else {}
        deployment = self._tiny_deployment(target, drafter)
        async with self._harness.gateway(self._launcher, method, deployment, admin=True) as gateway:
            answers = await collect_drafting(gateway, _CASES, auto=True)
            log = gateway.log.read_text(errors="replace")
        for name, sign in _SIGNS.items():
            if self._gpu and not re.search(sign, log):
                return StageResult("fails", f"The gateway ran without {name}. Its log says why.")
        if target not in self._references:
            self._references[target] = asyncio.create_task(self._collect_reference(target))
        # Another stage may need the reference after this one has run out of time.
        reference = await asyncio.shield(self._references[target])
        verification = Comparator(_CASES, answers, reference, _OPTIONS).verification()
        return StageResult.of(verification, "K on auto and pinned, and the lookup")

    async def _collect_reference(self, target: str) -> CaseResults:
        plain = self._tiny_deployment(target, {"method": "none"})
        async with self._harness.gateway(self._launcher, f"{target}-no-drafter", plain) as gateway:
            return await collect_reference(gateway.endpoint, gateway.model, _CASES)

    def _tiny_deployment(self, target: str, drafter: dict[str, str]) -> Deployment:
        engine = _TINY_ENGINE | (_ON_GPU if self._gpu else _ON_CPU)
        if self._gpu and target == "gemma4":
            # As on ROCm. On NVIDIA vLLM would compile FlashAttention 4, which needs the CuTe DSL.
            engine["attention_backend"] = "TRITON_ATTN"
        settings = {"model": str(self._checkpoints / target), "drafter": drafter, "engine": engine}
        return Deployment.model_validate(settings)

    async def _against_vllm(self) -> StageResult:
        """A step takes as long as with real weights, but the drafter is never right.

        So both servers run the same K. The ratio with no prediction then shows what Draftgate
        costs, and the ratio with one shows what the lookup gains.
        """
        harness, launcher, race = self._harness, self._launcher, self._race
        if not self._gpu or harness.report.device["gpus"][0]["memory_bytes"] < _RACE_GPU_BYTES:
            return StageResult.needs(f"a GPU with {_RACE_GPU_BYTES // GIB} GiB")
        target, drafter = eight_b.write_pair(self._checkpoints)
        head = {"method": "dspark", "model": str(drafter), "num_speculative_tokens": eight_b.BLOCK}
        settings = {"model": str(target), "drafter": head, "engine": _RACE_ENGINE}
        fixed = Deployment.model_validate(settings)
        steered = with_drafter(fixed, num_speculative_tokens="auto", lookup="request")
        prompts = list(map(_random_prompt, range((race.turns + 1) * max(race.concurrencies))))
        async with contextlib.AsyncExitStack() as stack:
            starts = (
                harness.gateway(launcher, "8b", steered, admin=True),
                harness.stock_vllm(launcher, fixed, {}),
            )
            tasks = [asyncio.create_task(stack.enter_async_context(start)) for start in starts]
            try:
                gateway, stock = await asyncio.gather(*tasks)
            finally:  # If one start fails, the other must not outlive this stage.
                await _cancel(tasks)
            await gateway.speculation(pin=eight_b.BLOCK)
            result = race_result(await race.run(gateway, stock, prompts), eight_b.BLOCK)
            accepted = (await gateway.speculation())["lookup"]["accepted"]["prediction"]
        if not accepted and result.verdict == "passes":
            message = f"{result.message} But no token of a prediction was accepted."
            return replace(result, verdict="inconclusive", message=message)
        return result


def _random_prompt(seed: int) -> Prompt:
    """It is sampled, since a greedy answer would loop. The seed makes the answer repeatable."""
    tokens = random.Random(seed).choices(range(2, eight_b.VOCABULARY_SIZE), k=_RACE_PROMPT_TOKENS)
    message = {"role": "user", "content": " ".join(map(eight_b.word, tokens))}
    options = {"temperature": 1, "seed": seed, "ignore_eos": True}
    return Prompt([message], f"prompt {seed}", extra=options, raw=True)


async def _cancel(tasks: Collection[asyncio.Task[object]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
