"""The stages that serve a real deployment. They share one gateway, unless a stage crashes it."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from ...config import Deployment
from ...config.export import with_drafter, with_engine, without_drafter
from ...errors import DraftgateError
from ...utils import hardware
from ...workloads import Prompt
from ..client.context_filter import fitting
from ..launch.launcher import Gateway, Launcher
from ..verify.cases import ALONE, BATCHED, OF_LOOKUP, Case, VerifyOptions, cases_for, cycled
from ..verify.collect import (
    CaseResult,
    CaseResults,
    Unanswered,
    collect,
    collect_reference,
    prepare_cases,
)
from ..verify.compare import Comparator
from ..verify.findings import Check, Verification
from .harness import Harness
from .race import Race, race_result
from .report import StageResult

_DEFAULT_K = 3
# Each server's share of the GPU's memory. The race runs two, and CUDA graphs take more on top.
_GPU_SHARE = 0.4
ON_GPU = VerifyOptions(lookup=True), Race(concurrencies=(1, 16), turns=16, max_tokens=128)
ON_CPU = VerifyOptions(requests=4, max_tokens=32, lookup=True), Race((1,), turns=6, max_tokens=32)


@dataclass(frozen=True)
class DeploymentUnderTest:
    deployment: Deployment
    launcher: Launcher
    # The variables that the gateway sets for itself, and that `vllm serve` must be given.
    vllm_variables: Mapping[str, str]


class OnlineStages:
    def __init__(
        self,
        harness: Harness,
        under_test: DeploymentUnderTest,
        prompts: Sequence[Prompt],
        turns: int | None,
    ) -> None:
        self._harness, self._prompts = harness, prompts
        self._launcher, self._vllm_variables = under_test.launcher, under_test.vllm_variables
        self._deployment = _sharing_memory(under_test.deployment, harness.report.has_gpu)
        self._options, race = ON_GPU if harness.report.has_gpu else ON_CPU
        self._race = replace(race, turns=turns or race.turns)
        drafter = self._deployment.drafter
        max_k = drafter.max_speculative_tokens or _DEFAULT_K
        self._k = drafter.fixed_tokens or min(_DEFAULT_K, max_k)
        self._stack = contextlib.AsyncExitStack()
        self._running: Gateway | None = None
        self._auto_failure: DraftgateError | None = None
        self._cases: dict[str, Case] = {}
        self._reference: CaseResults = {}

    async def run(self) -> None:
        async with self._stack:
            # `auto` is first, because a policy that has learnt nothing yet tries several K values.
            await self._harness.run("auto", self._auto)
            await self._harness.run("lookup", self._lookup)
            await self._harness.run("fixed-k", self._fixed_k)
            await self._harness.run("race", self._against_vllm)

    async def _auto(self) -> StageResult:
        await self._collect_reference()
        gateway = await self._on_auto()
        verification = await self._verify(gateway, [ALONE, BATCHED], "on auto")
        if verification.verdict == "fails":  # The engine may be gone, and its admin route with it.
            return StageResult.of(verification, "K on auto")
        # `auto` may rightly draft nothing in one of the two cases, but not in both.
        if not any(check.accepted_tokens for check in verification.checks):
            message, verification.verdict = "No draft token was accepted.", "inconclusive"
            verification.checks.append(
                Check(name="drafts", verdict="inconclusive", message=message)
            )
        result, state = StageResult.of(verification, "K on auto"), await gateway.speculation()
        result = replace(result, figures={**result.figures, "speculation": state})
        for engine in state["engines"]:
            if engine["mode"] != "auto":
                return replace(result, verdict="fails", message=engine["reason"])
        return result

    async def _lookup(self) -> StageResult:
        await self._collect_reference()
        names = [BATCHED, *OF_LOOKUP]  # The predictions are made from the answers to BATCHED.
        verification = await self._verify(await self._on_auto(), names, "with the lookup")
        return StageResult.of(verification, "the lookup")

    async def _fixed_k(self) -> StageResult:
        await self._collect_reference()
        try:
            gateway = await self._on_auto()
        except DraftgateError:  # A fixed K runs on vLLM's own scheduler, which may still start.
            gateway, setting = await self._gateway("fixed-k", self._k), f"K={self._k}"
        else:
            k = min(self._k, (await gateway.speculation())["max_speculative_tokens"])
            await gateway.speculation(pin=k)
            setting = f"K pinned at {k}"
        names = [name for name in await self._cases_on(gateway) if name not in OF_LOOKUP]
        verification = await self._verify(gateway, names, "with a fixed K", must_draft=True)
        return StageResult.of(verification, setting)

    async def _against_vllm(self) -> StageResult:
        gateway, race = await self._on_auto(), self._race
        count, server = (
            (race.turns + 1) * max(race.concurrencies),
            (gateway.endpoint, gateway.model),
        )
        fitted = await fitting(*server, self._prompts, count, race.max_tokens, chat=True)
        fixed = self._with_k(self._k)
        async with self._harness.stock_vllm(self._launcher, fixed, self._vllm_variables) as stock:
            ratios = await race.run(gateway, stock, cycled(fitted.prompts, count))
        return race_result(ratios, self._k)

    async def _verify(
        self, gateway: Gateway, names: Collection[str], label: str, must_draft: bool = False
    ) -> Verification:
        cases = await self._cases_on(gateway)
        asked = {name: cases[name] for name in names}
        answers = await collect(gateway.endpoint, gateway.model, asked, label)
        options = replace(self._options, assume_drafting=not must_draft)
        return Comparator(cases, answers, self._reference, options).verification()

    async def _collect_reference(self) -> None:
        """If the reference fails, a stage is inconclusive but still tries to start its server."""
        if self._reference:
            return
        plain = without_drafter(self._deployment)
        try:
            async with self._harness.gateway(self._launcher, "no-drafter", plain) as gateway:
                cases = await self._cases_on(gateway)
                self._reference = await collect_reference(gateway.endpoint, gateway.model, cases)
        except DraftgateError as error:
            failed = CaseResult([], failure=Unanswered(str(error).rstrip(".")))
            self._reference = dict.fromkeys(cases_for(self._prompts, self._options), failed)

    async def _cases_on(self, gateway: Gateway) -> dict[str, Case]:
        if not self._cases:
            server = gateway.endpoint, gateway.model
            self._cases, _ = await prepare_cases(*server, self._prompts, self._options)
        return self._cases

    async def _on_auto(self) -> Gateway:
        if self._auto_failure:
            raise self._auto_failure
        try:
            gateway = await self._gateway("auto", "auto")
        except DraftgateError as failure:
            self._auto_failure = failure  # A second start would only fail just as slowly.
            raise
        await gateway.speculation(pin="auto")
        return gateway

    async def _gateway(self, name: str, k: int | str) -> Gateway:
        """Return the gateway of the previous stage if it still answers, or else start one."""
        if self._running is None or not await self._running.is_ready():
            self._running = None
            await self._stack.aclose()
            serving = self._harness.gateway(self._launcher, name, self._with_k(k), k == "auto")
            self._running = await self._stack.enter_async_context(serving)
        return self._running

    def _with_k(self, k: int | str) -> Deployment:
        # Left unset, the lookup is on with `auto`, and off while K is a number.
        return with_drafter(self._deployment, lookup=None, num_speculative_tokens=k)


def _sharing_memory(deployment: Deployment, gpu: bool) -> Deployment:
    engine = dict(deployment.engine)
    if gpu:
        given = float(engine.get("gpu_memory_utilization", _GPU_SHARE))
        engine["gpu_memory_utilization"] = min(given, _GPU_SHARE)
    else:
        engine = {"kv_cache_memory_bytes": hardware.GIB, "enforce_eager": True} | engine
    return with_engine(deployment, engine)
