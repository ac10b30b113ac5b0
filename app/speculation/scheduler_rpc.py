"""From the API process, start, pin and read every engine core's steering, or call its workers."""

import asyncio
import math
import time
from dataclasses import asdict
from typing import Any, Literal

from vllm import AsyncLLMEngine

from ..engine_counters import EngineCounters
from ..errors import RequestError
from ..metrics import SpeculationMetrics
from ..metrics.counts import Sources
from .config.plan import NoLookup, Unsteered
from .settings import LookupSettings, SteeringSettings

_POLL_SECONDS = 0.5
# Asking the workers can hold up one step, so that is done less often.
_WORKER_POLL_SECONDS = 10
# The methods of `SteeredScheduler` that are called from here.
_Method = Literal["pin", "expect_acceptance", "counters", "describe"]


class SchedulerRPC:
    def __init__(
        self,
        plan: SteeringSettings | Unsteered,
        num_spec_tokens: int,
        lookup: LookupSettings | NoLookup,
        times_drafter: bool = False,
    ) -> None:
        self._times_drafter = times_drafter
        # When the workers were last asked for the drafter's share, and the steps at K=0 by then.
        self._share_read_at, self._steps_at_zero = -math.inf, -1
        self._plan, self._num_spec_tokens, self._lookup = plan, num_spec_tokens, lookup
        self._client: Any = None
        self._metrics: SpeculationMetrics | None = None
        self._setting: int | str = (
            "auto" if isinstance(plan, SteeringSettings) and plan.auto else num_spec_tokens
        )
        # Without the lock, two concurrent pins could reach two engine cores in different orders.
        self._lock = asyncio.Lock()

    @property
    def widths(self) -> list[int]:
        """The widths that the engine is built for. Empty if vLLM's own scheduler runs."""
        if isinstance(self._lookup, LookupSettings):
            return self._lookup.widths
        return self._plan.k_values if isinstance(self._plan, SteeringSettings) else []

    async def start(self, client: AsyncLLMEngine, metrics: SpeculationMetrics) -> None:
        self._client, self._metrics = client, metrics
        if isinstance(plan := self._plan, SteeringSettings):
            await self._record("pin", None if plan.auto else plan.fixed_k)

    async def keep_metrics(self) -> None:
        """Poll the steering's counters, since vLLM's step statistics have no field for them."""
        while isinstance(self._plan, SteeringSettings):
            await asyncio.sleep(_POLL_SECONDS)
            try:
                await self._record("counters")
            except Exception:
                if self._client.errored:  # The engine has died, which the watchdog reports.
                    return
                assert self._metrics is not None
                self._metrics.record_error("K's counters could not be read.")

    async def describe(self) -> dict[str, Any]:
        plan = self._plan
        if isinstance(plan, SteeringSettings):
            k_values, engines = plan.k_values, await self._call("describe")
        else:
            k_values = []
            engine = {"mode": "fixed", "num_speculative_tokens": self._num_spec_tokens}
            engine["reason"] = f"K cannot change, because {plan.reason}."
            engines = [engine | {"acceptance_by_position": [], "table": []}]
        estimate = self._metrics.recent().speedup if self._metrics else float("nan")
        return {
            "version": 1,
            "num_speculative_tokens": self._setting,
            "max_speculative_tokens": max(k_values, default=self._num_spec_tokens),
            "choices": k_values,
            "speedup_estimate": round(estimate, 3) if estimate > 0 else None,
            "baseline": self._metrics and self._metrics.baseline,
            "lookup": self._describe_lookup(engines),
            "engines": engines,
        }

    async def pin(self, num_spec_tokens: int | None) -> None:
        """None stands for `auto`."""
        if isinstance(plan := self._plan, Unsteered):
            hint = "Change the deployment, and restart the gateway."
            raise RequestError(409, f"K cannot change, because {plan.reason}. {hint}")
        if num_spec_tokens is not None and num_spec_tokens > plan.k_values[-1]:
            raise RequestError(
                400,
                f"K is at most {plan.k_values[-1]} on this server. "
                "For more, restart it with a higher --max-spec-tokens.",
                "num_speculative_tokens",
            )
        async with self._lock:
            await self._record("pin", num_spec_tokens)
            setting = "auto" if num_spec_tokens is None else num_spec_tokens
            if setting != self._setting and self._metrics is not None:
                is_as_deployed = not plan.auto and setting == plan.fixed_k
                self._metrics.record_pin(setting != "auto" and not is_as_deployed)
            self._setting = setting

    async def expect_acceptance(self, first_rate: float | None) -> None:
        """Tell the policy that the drafter has new weights, and their acceptance rate if known."""
        if isinstance(self._plan, SteeringSettings):
            await self._call("expect_acceptance", first_rate)
            await self._record("counters")

    async def call_workers(self, method: str, *args: object) -> list[Any]:
        """Returns the answer of each worker. vLLM's own call gives only one engine core's."""
        call = self._client.engine_core.call_utility_all_async
        engines = await call("collective_rpc", f"draftgate_{method}", None, args, None)
        return [answer for workers in engines for answer in workers]

    def _describe_lookup(self, engines: list[dict[str, Any]]) -> dict[str, Any]:
        lookup, sources = self._lookup, self._metrics.sources if self._metrics else Sources()
        if isinstance(lookup, NoLookup):
            mode, widths, reason = "off", [], f"The lookup is off, because {lookup.reason}."
        else:
            mode, widths, reason = "shared" if lookup.shared else "request", lookup.widths, ""
            if reports := [engine["lookup"] for engine in engines if "lookup" in engine]:
                sources = Sources.summed(reports)
                reason = min(reports, key=lambda report: report["active"])["reason"]
        return {
            "mode": mode,
            "max_lookup_tokens": max(widths, default=0),
            "widths": widths,
            "reason": reason,
            **asdict(sources),
        }

    async def _record(self, method: _Method, *args: int | None) -> None:
        engines: list[EngineCounters] = await self._call(method, *args)
        if self._metrics is not None:
            self._metrics.record_steering(engines)
            if self._times_drafter:
                await self._read_share(self._metrics, sum(one["steps"][0] for one in engines))

    async def _read_share(self, metrics: SpeculationMetrics, steps_at_zero: int) -> None:
        is_due = time.monotonic() - self._share_read_at > _WORKER_POLL_SECONDS
        may_be_new = metrics.drafter_share is None and steps_at_zero != self._steps_at_zero
        if is_due or may_be_new:
            self._share_read_at, self._steps_at_zero = time.monotonic(), steps_at_zero
            if shares := [s for s in await self.call_workers("drafter_share") if s is not None]:
                metrics.drafter_share = max(shares)

    async def _call(self, method: _Method, *args: float | None) -> Any:
        """Returns a list with the answer of each engine core."""
        return await self._client.engine_core.call_utility_all_async(f"draftgate_{method}", *args)
