"""A stage for each trained method: `verify`'s checks, on a tiny target with a tiny drafter."""

import asyncio
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import drafters

from ....config import Deployment
from ....utils.hardware import GIB
from ....workloads import Prompt
from ...verify.cases import Case, VerifyOptions, cases_for
from ...verify.collect import CaseResults, collect_drafting, collect_reference
from ...verify.compare import Comparator
from ..outputs import verified
from ..report import StageResult
from ..servers import Servers
from .tiny_models import PAIRS

_TEXTS = ("abcd", "Hello there", "dcba dcba dcba", "x", "The quick brown fox", "aab", "42", "cc b")
_OPTIONS = VerifyOptions(requests=len(_TEXTS), concurrency=8, max_tokens=48, lookup=True)
# With a stated cache, vLLM does not measure the free memory, so several servers can start at once.
_ENGINE = {
    "max_model_len": 512,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": GIB // 4,
    "gpu_memory_utilization": 0.05,
}
# A GPU serves 16 bits, and has other attention kernels for 32.
_ON_GPU, _ON_CPU = {"dtype": "bfloat16"}, {"dtype": "float32", "enforce_eager": True}
# What the log of a gateway shows if it runs as one in production does.
_SIGNS = {"CUDA graphs": r"Graphs: +up to", "asynchronous scheduling": "SteeredAsyncScheduler"}


@dataclass
class Methods:
    servers: Servers
    checkpoints: Path
    gpu: bool
    # By target. Three of the methods share one.
    _references: dict[str, asyncio.Task[CaseResults]] = field(default_factory=dict)

    async def check(self, method: str) -> StageResult:
        if drafters.find(method).needs_v2_runner and not self.gpu:
            return StageResult("skipped", "It did not run, because it needs a GPU's model runner.")
        target, model = PAIRS[method]
        # Both are stated, so that the lookup stays on while K is pinned.
        drafter = {"method": method, "num_speculative_tokens": "auto", "lookup": "request"}
        drafter |= {"model": str(self.checkpoints / model)} if model else {}
        deployment, cases = self._deployment(target, drafter), _cases()
        async with self.servers.gateway(method, deployment, admin=True) as gateway:
            answers = await collect_drafting(gateway, cases, auto=True)
            log = gateway.log.read_text(errors="replace")
        for name, sign in _SIGNS.items():
            if self.gpu and not re.search(sign, log):
                return StageResult("fails", f"The gateway ran without {name}. Its log says why.")
        if target not in self._references:
            self._references[target] = asyncio.create_task(self._reference(target))
        # Another stage may need the reference after this one has run out of time.
        reference = await asyncio.shield(self._references[target])
        verification = Comparator(cases, answers, reference, _OPTIONS).verification()
        return verified(verification, "K on auto and pinned, and the lookup")

    async def close(self) -> None:
        for task in self._references.values():
            task.cancel()
        await asyncio.gather(*self._references.values(), return_exceptions=True)

    async def _reference(self, target: str) -> CaseResults:
        deployment = self._deployment(target, {"method": "none"})
        async with self.servers.gateway(f"{target}-no-drafter", deployment) as gateway:
            return await collect_reference(gateway.endpoint, gateway.model, _cases())

    def _deployment(self, target: str, drafter: dict[str, Any]) -> Deployment:
        engine = _ENGINE | (_ON_GPU if self.gpu else _ON_CPU)
        if self.gpu and target == "gemma4":
            # As on ROCm. On NVIDIA vLLM would compile FlashAttention 4, which needs the CuTe DSL.
            engine["attention_backend"] = "TRITON_ATTN"
        settings = {"model": str(self.checkpoints / target), "drafter": drafter, "engine": engine}
        return Deployment.model_validate(settings)


def _cases() -> dict[str, Case]:
    prompts = [
        Prompt([{"role": "user", "content": text}], f"prompt {number}", raw=True)
        for number, text in enumerate(_TEXTS, 1)
    ]
    return cases_for(prompts, _OPTIONS)
