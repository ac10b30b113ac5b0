"""The stages that verify the output. They share one record of the target with no drafter."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...errors import DraftgateError
from ..client.context_filter import fitting
from ..launch.launcher import Gateway
from ..verify.cases import ALONE, BATCHED, OF_LOOKUP, Options, Trial, trials_for
from ..verify.collect import Record, Recording, Unanswered, record, record_reference
from ..verify.compare import Judge
from ..verify.findings import Verification
from ..verify.render import describe_check, describe_lookup
from ..workloads import Prompt
from .report import Result
from .servers import Servers


class Outputs:
    def __init__(self, servers: Servers, prompts: Sequence[Prompt], options: Options) -> None:
        self._servers, self._prompts = servers, prompts
        self._options = replace(options, lookup=True)
        self._trials: dict[str, Trial] = {}
        self._reference: Record = {}

    async def auto(self) -> Result:
        await self._record_reference()
        gateway = await self._servers.on_auto()
        judge = await self._judge(gateway, [ALONE, BATCHED], "on auto")
        result = _result(judge.of_auto(), "K on auto")
        if result.verdict == "fails":  # The engine may be gone, and its admin route with it.
            return result
        state = await gateway.speculation()
        result = replace(result, figures={**result.figures, "speculation": state})
        for engine in state["engines"]:
            if engine["mode"] != "auto":
                return replace(result, verdict="fails", message=engine["reason"])
        return result

    async def lookup(self) -> Result:
        await self._record_reference()
        # The predictions are made from the answers to BATCHED.
        names = [BATCHED, *OF_LOOKUP]
        judge = await self._judge(await self._servers.on_auto(), names, "with the lookup")
        verification = judge.of_lookup()
        result = _result(verification, "the lookup")
        assert verification.looked_up is not None
        counts = describe_lookup(verification.looked_up)
        return replace(result, message=f"{result.message} {counts}")

    async def fixed_k(self) -> Result:
        await self._record_reference()
        gateway, setting = await self._servers.with_fixed_k()
        names = [name for name in await self._trials_on(gateway) if name not in OF_LOOKUP]
        judge = await self._judge(gateway, names, "with a fixed K")
        plain = replace(judge, options=replace(self._options, lookup=False))
        return _result(plain.verification(), setting)

    async def _record_reference(self) -> None:
        """Once. Without it a stage is inconclusive, but still shows whether its server starts."""
        if self._reference:
            return
        try:
            async with self._servers.reference() as gateway:
                trials = await self._trials_on(gateway)
                self._reference = await record_reference(gateway.endpoint, gateway.model, trials)
        except DraftgateError as error:
            failed = Recording([], failure=Unanswered(str(error).rstrip(".")))
            self._reference = dict.fromkeys(trials_for(self._prompts, self._options), failed)

    async def _trials_on(self, gateway: Gateway) -> dict[str, Trial]:
        if not self._trials:
            server = gateway.endpoint, gateway.model
            count, tokens = self._options.requests, self._options.max_tokens
            fitted = await fitting(*server, self._prompts, count, tokens, chat=True)
            self._trials = trials_for(fitted.prompts, self._options)
        return self._trials

    async def _judge(self, gateway: Gateway, names: Sequence[str], side: str) -> Judge:
        trials = await self._trials_on(gateway)
        ours = await record(gateway.endpoint, gateway.model, {n: trials[n] for n in names}, side)
        return Judge(trials, ours, self._reference, self._options)


def _result(verification: Verification, setting: str) -> Result:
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
    return Result(verification.verdict, message, figures)
