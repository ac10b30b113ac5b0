"""Put the same load on every engine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from secrets import token_hex

from ...workloads import Prompt, Workload
from ..bench.holding import Limits, why_not_held
from ..bench.results import LoadResult, percentile
from ..bench.run import WARM_UP_TOKENS
from ..client.arrivals import Arrivals
from ..client.context_filter import fitting
from ..client.load import run_load
from ..client.spec import LoadSpec
from ..launch.launcher import Gateway
from .results import Figures, Level, Prompts, TuneSettings

_MIN_MS = 0.001  # A whole answer may come in one chunk.
# For the runs that are not measured, where the others are an open loop.
_OPEN_LOOP_CONCURRENCY = 16


@dataclass(frozen=True)
class Measured:
    load: LoadResult
    # In an open loop: the requests a second, and why the engine did not keep up with them.
    rate: float | None = None
    behind: str | None = None


class Meter:
    def __init__(self, gateway: Gateway, settings: TuneSettings, workload: Workload) -> None:
        self._gateway, self._settings, self._workload = gateway, settings, workload
        self._widest = max(settings.requests, default=_OPEN_LOOP_CONCURRENCY)

    async def choose_prompts(self) -> Prompts:
        """Run with no draft. Its answers fix the lengths that every setting generates.

        Running to the limit would flatter a drafter: a model repeats itself past its end.
        """
        settings, gateway, workload = self._settings, self._gateway, self._workload
        count, server = max(settings.levels.values()), (gateway.endpoint, gateway.model)
        fitted = await fitting(*server, workload.prompts, count, settings.max_tokens, settings.chat)
        load = self._load(fitted.prompts)
        lengths = list(map(load.length, fitted.prompts))
        if not settings.ignore_eos:
            run = await self._run(load, len(lengths), self._widest)
            lengths = [
                min(limit, max(2, sample.tokens // sample.answers))
                for limit, sample in zip(lengths, run.samples, strict=True)
            ]
        from_records, overridden = load.fields_used()
        return Prompts(
            used=[prompt.where for prompt in fitted.prompts],
            too_long=fitted.too_long,
            output_tokens=lengths,
            total=workload.total,
            sample=replace(workload, prompts=fitted.prompts).describe(),
            from_records=from_records,
            overridden=overridden,
        )

    async def warm_up(self, prompts: Prompts) -> None:
        """A full batch that shrinks to one."""
        count = self._widest if self._settings.warm_up is None else self._settings.warm_up
        longest = min(WARM_UP_TOKENS, self._settings.max_tokens or WARM_UP_TOKENS)
        lengths = [
            min(length, max(1, longest // 2 - number % longest))
            for number, length in enumerate(prompts.output_tokens)
        ]
        load = self._load(used_prompts(self._workload, prompts), lengths)
        await self._run(load, count, self._widest)

    async def measure(self, prompts: Prompts, level: Level) -> Measured:
        settings, count = self._settings, self._settings.levels[level]
        load = self._load(used_prompts(self._workload, prompts), prompts.output_tokens)
        if not settings.open_requests:
            return Measured(await self._run(load, count, int(level)))
        if settings.arrivals:
            arrivals = Arrivals.recorded(load.prompts[:count], level)
        else:
            arrivals = Arrivals.at_rate(load, count, level, settings.seed or 0)
        run = await self._run(load, len(arrivals.times), arrivals)
        return Measured(run, arrivals.rate, why_not_held([run], arrivals, Limits()))

    def _load(self, prompts: Sequence[Prompt], lengths: Sequence[int] = ()) -> LoadSpec:
        settings = self._settings
        return LoadSpec(
            self._gateway.model,
            prompts,
            settings.max_tokens,
            settings.temperature,
            settings.chat,
            ignore_eos=bool(lengths),
            lengths=lengths,
            salt=token_hex(8),
        )

    async def _run(self, load: LoadSpec, count: int, pace: int | Arrivals) -> LoadResult:
        gateway = self._gateway
        run = await run_load(gateway.endpoint, load, count, pace)
        if run.failures:
            # An open loop may fill the queue, and the refusals then only mean too high a rate.
            overloaded = isinstance(pace, Arrivals) and run.samples and await gateway.is_ready()
            if not overloaded:
                failed = f"{len(run.failures)} of {count} requests failed: {run.failures[0]}."
                raise gateway.failed(failed)
        if run.counters.lookup_errors:
            raise gateway.failed("An error turned the lookup off.")
        return run


def used_prompts(workload: Workload, prompts: Prompts) -> list[Prompt]:
    looked_at = workload.prompts[: len(prompts.used) + len(prompts.too_long)]
    too_long = set(prompts.too_long)
    return [prompt for prompt in looked_at if prompt.where not in too_long]


def figures_of(measured: Measured) -> Figures:
    run = measured.load
    first = [sample.first_token_seconds for sample in run.samples]
    each = [sample.seconds_per_token or 0 for sample in run.samples]

    def milliseconds(seconds: Sequence[float], share: float) -> float:
        return max(_MIN_MS, 1000 * percentile(seconds, share))

    return Figures(
        tokens_per_second=run.tokens_per_second,
        token_ms=milliseconds(each, 0.5),
        token_ms_p95=milliseconds(each, 0.95),
        first_token_ms=milliseconds(first, 0.5),
        first_token_ms_p95=milliseconds(first, 0.95),
        waiting_share=sum(first) / (sum(first) + sum(s.decode_seconds for s in run.samples)),
        behind_share=measured.behind is not None,
    )
