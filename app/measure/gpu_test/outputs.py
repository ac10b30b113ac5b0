"""The stages that verify the output. They share the answers of the target with no drafter."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...errors import DraftgateError
from ...workloads import Prompt
from ..client.context_filter import fitting
from ..launch.launcher import Gateway
from ..verify.cases import ALONE, BATCHED, OF_LOOKUP, Case, VerifyOptions, cases_for
from ..verify.collect import CaseResult, CaseResults, Unanswered, collect, collect_reference
from ..verify.compare import Comparator
from ..verify.findings import Verification
from ..verify.render import describe_check, describe_lookup
from .report import StageResult
from .servers import StageServers


class Outputs:
    def __init__(
        self, servers: StageServers, prompts: Sequence[Prompt], options: VerifyOptions
    ) -> None:
        self._servers, self._prompts = servers, prompts
        self._options = replace(options, lookup=True)
        self._cases: dict[str, Case] = {}
        self._reference: CaseResults = {}

    async def auto(self) -> StageResult:
        await self._collect_reference()
        gateway = await self._servers.on_auto()
        comparator = await self._comparator(gateway, [ALONE, BATCHED], "on auto")
        result = verified(comparator.of_auto(), "K on auto")
        if result.verdict == "fails":  # The engine may be gone, and its admin route with it.
            return result
        state = await gateway.speculation()
        result = replace(result, figures={**result.figures, "speculation": state})
        for engine in state["engines"]:
            if engine["mode"] != "auto":
                return replace(result, verdict="fails", message=engine["reason"])
        return result

    async def lookup(self) -> StageResult:
        await self._collect_reference()
        # The predictions are made from the answers to BATCHED.
        names = [BATCHED, *OF_LOOKUP]
        comparator = await self._comparator(await self._servers.on_auto(), names, "with the lookup")
        verification = comparator.of_lookup()
        result = verified(verification, "the lookup")
        assert verification.looked_up is not None
        counts = describe_lookup(verification.looked_up)
        return replace(result, message=f"{result.message} {counts}")

    async def fixed_k(self) -> StageResult:
        await self._collect_reference()
        gateway, setting = await self._servers.with_fixed_k()
        names = [name for name in await self._cases_on(gateway) if name not in OF_LOOKUP]
        comparator = await self._comparator(gateway, names, "with a fixed K")
        plain = replace(comparator, options=replace(self._options, lookup=False))
        return verified(plain.verification(), setting)

    async def _collect_reference(self) -> None:
        """If the reference fails, a stage is inconclusive but still tries to start its server."""
        if self._reference:
            return
        try:
            async with self._servers.reference() as gateway:
                cases = await self._cases_on(gateway)
                self._reference = await collect_reference(gateway.endpoint, gateway.model, cases)
        except DraftgateError as error:
            failed = CaseResult([], failure=Unanswered(str(error).rstrip(".")))
            self._reference = dict.fromkeys(cases_for(self._prompts, self._options), failed)

    async def _cases_on(self, gateway: Gateway) -> dict[str, Case]:
        if not self._cases:
            server = gateway.endpoint, gateway.model
            count, tokens = self._options.requests, self._options.max_tokens
            fitted = await fitting(*server, self._prompts, count, tokens, chat=True)
            self._cases = cases_for(fitted.prompts, self._options)
        return self._cases

    async def _comparator(self, gateway: Gateway, names: Sequence[str], server: str) -> Comparator:
        cases = await self._cases_on(gateway)
        candidate = await collect(
            gateway.endpoint, gateway.model, {n: cases[n] for n in names}, server
        )
        return Comparator(cases, candidate, self._reference, self._options)


def verified(verification: Verification, setting: str) -> StageResult:
    figures: dict[str, Any] = verification.model_dump(exclude_none=True)
    checks = verification.checks
    if verification.verdict == "passes":
        accepted = sum(check.accepted_tokens or 0 for check in checks)
        verified = sum(check.verified_tokens or 0 for check in checks)
        message = (
            f"With {setting}, {len(checks)} checks found no change in the output. "
            f"Draft tokens accepted: {accepted:,.0f} of {verified:,.0f}."
        )
    else:
        worst = next(check for check in checks if check.verdict == verification.verdict)
        message = f"With {setting}, {worst.name}: {describe_check(worst)}"
    return StageResult(verification.verdict, message, figures)
