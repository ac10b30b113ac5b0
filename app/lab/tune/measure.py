"""Put the same load on every engine."""

import dataclasses
from collections.abc import Sequence
from secrets import token_hex

from ..bench.results import LoadResult, percentile
from ..bench.run import WARM_UP_TOKENS
from ..client.context_filter import fitting
from ..client.load import LoadSpec, run_load
from ..launch.launcher import Gateway
from ..workloads import Prompt
from .results import Figures, Prompts, TuneSettings

_MIN_MS = 0.001  # A whole answer may come in one chunk.


class Meter:
    def __init__(
        self, gateway: Gateway, settings: TuneSettings, workload: Sequence[Prompt]
    ) -> None:
        self._gateway, self._settings, self._workload = gateway, settings, workload

    async def choose_prompts(self) -> Prompts:
        """Run on the baseline, whose answers fix the lengths that every candidate generates.

        Running to --max-tokens would flatter a drafter: a model repeats itself past its end.
        """
        settings, gateway = self._settings, self._gateway
        count, max_tokens = max(settings.requests.values()), settings.max_tokens
        fitted = await fitting(
            gateway.endpoint, gateway.model, self._workload, count, max_tokens, settings.chat
        )
        lengths = [max_tokens] * len(fitted.prompts)
        if not settings.ignore_eos:
            run = await self._run(fitted.prompts, None, len(lengths), max(settings.requests))
            lengths = [max(2, sample.tokens) for sample in run.samples]
        used = [prompt.where for prompt in fitted.prompts]
        return Prompts(used=used, too_long=fitted.too_long, output_tokens=lengths)

    async def warm_up(self, prompts: Prompts, whole: bool) -> None:
        """A new engine gets a full batch that shrinks to one, and a new K a single request."""
        concurrency = max(self._settings.requests)
        count = self._settings.warm_up
        if count is None:
            count = concurrency if whole else 1
        longest = min(WARM_UP_TOKENS, self._settings.max_tokens)
        used = used_prompts(self._workload, prompts)
        lengths = [max(1, longest // 2 - number % longest) for number in range(len(used))]
        await self._run(used, lengths, count, concurrency)

    async def measure(self, prompts: Prompts, level: int) -> LoadResult:
        used, count = used_prompts(self._workload, prompts), self._settings.requests[level]
        return await self._run(used, prompts.output_tokens, count, level)

    async def _run(
        self, prompts: Sequence[Prompt], lengths: Sequence[int] | None, count: int, level: int
    ) -> LoadResult:
        settings, gateway = self._settings, self._gateway
        options = {"temperature": settings.temperature, "chat": settings.chat, "salt": token_hex(8)}
        load = LoadSpec.of(gateway.model, prompts, settings.max_tokens, **options)
        if lengths:
            load = dataclasses.replace(load, lengths=lengths, ignore_eos=True)
        run = await run_load(gateway.endpoint, load, count, level)
        if run.failures:
            raise gateway.failed(
                f"{len(run.failures)} of {count} requests failed: {run.failures[0]}."
            )
        if run.counters.lookup_errors:
            raise gateway.failed("An error turned the lookup off.")
        return run


def used_prompts(workload: Sequence[Prompt], prompts: Prompts) -> list[Prompt]:
    looked_at = workload[: len(prompts.used) + len(prompts.too_long)]
    too_long = set(prompts.too_long)
    return [prompt for prompt in looked_at if prompt.where not in too_long]


def figures_of(run: LoadResult) -> Figures:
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
    )
