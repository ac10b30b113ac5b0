"""Send an engine the requests of a tuning run. Every engine gets the same ones."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from secrets import token_hex
from statistics import fmean

from ...errors import DraftgateError
from ...workloads import Prompt, Workload
from ...workloads.prompt import Group
from ..bench.holding import Limits, why_not_held
from ..bench.results import LoadResult, percentile
from ..bench.run import WARM_UP_TOKENS
from ..client.arrivals import Arrivals
from ..client.context_filter import fitting
from ..client.load import run_load
from ..client.spec import DEFAULT_MAX_TOKENS, LoadSpec
from ..launch.launcher import Gateway
from ..verify.cases import Case, VerifyOptions, cases_for
from ..verify.collect import with_history
from .results import Figures, Level, Prompts, TuneSettings

_MIN_MS = 0.001  # TPOT is 0 if an answer comes in one chunk, and 0 has no logarithm.
# An open loop has no concurrency of its own, so its unmeasured requests are sent at this one.
_OPEN_LOOP_CONCURRENCY = 16


@dataclass(frozen=True)
class Measured:
    load: LoadResult
    spec: LoadSpec
    # Only an open loop has these: its requests per second, and why the engine fell behind.
    rate: float | None = None
    behind: str | None = None

    @property
    def relative_tpot(self) -> dict[str, float]:
        """By key and kind: their TPOT over the median, which the machine's speed leaves alone."""
        logs, median_ms = defaultdict(list), self.figures.token_ms
        # A refused request has no sample, and then the samples cannot be told apart.
        for number, sample in enumerate(() if self.load.failures else self.load.samples):
            if seconds := sample.seconds_per_token:
                for name in _names_of(self.spec.prompt(number).group):
                    logs[name].append(math.log(1000 * seconds / median_ms))
        return {name: math.exp(fmean(some)) for name, some in logs.items()}

    @property
    def figures(self) -> Figures:
        samples = self.load.samples
        ttft = [sample.first_token_seconds for sample in samples]
        tpot = [sample.seconds_per_token or 0 for sample in samples]

        def milliseconds(seconds: Sequence[float], share: float) -> float:
            return max(_MIN_MS, 1000 * percentile(seconds, share))

        return Figures(
            tokens_per_second=self.load.tokens_per_second,
            token_ms=milliseconds(tpot, 0.5),
            token_ms_p95=milliseconds(tpot, 0.95),
            first_token_ms=milliseconds(ttft, 0.5),
            first_token_ms_p95=milliseconds(ttft, 0.95),
            waiting_share=sum(ttft) / (sum(ttft) + sum(one.decode_seconds for one in samples)),
            behind_share=self.behind is not None,
        )


class Meter:
    def __init__(self, gateway: Gateway, settings: TuneSettings, workload: Workload) -> None:
        self._gateway, self._settings, self._workload = gateway, settings, workload
        self._max_concurrency = max(settings.requests, default=_OPEN_LOOP_CONCURRENCY)

    async def choose_prompts(self) -> Prompts:
        """Call this while nothing is drafted. Its answers set the lengths for every setting.

        Generating up to the limit would flatter a drafter, because a model repeats itself once it
        is past the end of its answer.
        """
        settings, gateway, workload = self._settings, self._gateway, self._workload
        count, server = max(settings.levels.values()), (gateway.endpoint, gateway.model)
        fitted = await fitting(*server, workload.prompts, count, settings.max_tokens, settings.chat)
        load = self._load(fitted.prompts)
        lengths = list(map(load.length, fitted.prompts))
        if not settings.ignore_eos:
            run = await self._run(load, len(lengths), self._max_concurrency)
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
            groups=_count_by_name(workload.groups),
            sampled_groups=_count_by_name(Counter(prompt.group for prompt in fitted.prompts)),
        )

    async def warm_up(self, prompts: Prompts) -> None:
        """Send a full batch whose answers end one by one, so that each batch size is run."""
        count = self._max_concurrency if self._settings.warm_up is None else self._settings.warm_up
        longest = min(WARM_UP_TOKENS, self._settings.max_tokens or WARM_UP_TOKENS)
        lengths = [
            min(length, max(1, longest // 2 - number % longest))
            for number, length in enumerate(prompts.output_tokens)
        ]
        load = self._load(self._used(prompts), lengths)
        await self._run(load, count, self._max_concurrency)

    async def measure(self, prompts: Prompts, level: Level) -> Measured:
        settings, count = self._settings, self._settings.levels[level]
        load = self._load(self._used(prompts), prompts.output_tokens)
        if not settings.open_requests:
            return Measured(await self._run(load, count, int(level)), load)
        if settings.arrivals:
            arrivals = Arrivals.recorded(load.prompts[:count], level)
        else:
            arrivals = Arrivals.at_rate(load, count, level, settings.seed or 0)
        run = await self._run(load, len(arrivals.times), arrivals)
        return Measured(run, load, arrivals.rate, why_not_held([run], arrivals, Limits()))

    async def verification_cases(self, prompts: Prompts, options: VerifyOptions) -> dict[str, Case]:
        """The cases all have one length, so a prompt that fitted its own answer may not fit now."""
        length = self._settings.max_tokens or min(options.max_tokens, max(prompts.output_tokens))
        server = self._gateway.endpoint, self._gateway.model
        fitted = await fitting(*server, self._used(prompts), options.requests, length, options.chat)
        try:
            whole = await with_history(*server, fitted.prompts, length)
        except DraftgateError as error:  # It fails this candidate, and not the whole run.
            raise self._gateway.failed(str(error)) from error
        return cases_for(whole, replace(options, max_tokens=length))

    def _used(self, prompts: Prompts) -> list[Prompt]:
        looked_at = self._workload.prompts[: len(prompts.used) + len(prompts.too_long)]
        too_long = set(prompts.too_long)
        return [prompt for prompt in looked_at if prompt.where not in too_long]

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
            salt=token_hex(8),  # No run may gain from the caches that an earlier one filled.
        )

    async def _run(self, load: LoadSpec, count: int, pace: int | Arrivals) -> LoadResult:
        gateway = self._gateway
        run = await run_load(gateway.endpoint, load, count, pace)
        if run.failures:
            # An open loop may fill the queue. Refusals then mean only that the rate is too high.
            overloaded = isinstance(pace, Arrivals) and run.samples and await gateway.is_ready()
            if not overloaded:
                failed = f"{len(run.failures)} of {count} requests failed: {run.failures[0]}."
                raise gateway.failed(failed)
        if run.counters.lookup_errors:
            raise gateway.failed("The lookup had an error, and turned itself off.")
        return run


def _names_of(group: Group) -> list[str]:
    key_name, kind = group
    return [f"kind {kind}", *[f"key {key_name}"] * (key_name is not None)]


def _count_by_name(groups: Counter[Group]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for group, count in groups.items():
        counts.update(dict.fromkeys(_names_of(group), count))
    return dict(counts)


def verify_options(settings: TuneSettings) -> VerifyOptions:
    return VerifyOptions(
        requests=min(VerifyOptions.requests, max(settings.levels.values())),
        max_tokens=settings.max_tokens or DEFAULT_MAX_TOKENS,
        samples=settings.samples,
        tie_margin=settings.tie_margin,
        chat=settings.chat,
        show_prompts=settings.show_prompts,
    )
