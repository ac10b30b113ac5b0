"""Start the engines of a tuning run, measure rounds on them, and save each result."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import AsyncIterator, Sequence

from ...config import Deployment
from ...workloads import Workload
from ..client.context_filter import describe_too_long
from ..launch.launcher import Gateway, Launcher
from .folder import OutputFolder
from .measure import Meter, figures_of
from .results import BASELINE, Level, Results, Run, Stage, Start, Tokens
from .schedule import Schedule

logger = logging.getLogger(__name__)


class Runner:
    def __init__(
        self,
        results: Results,
        folder: OutputFolder,
        launcher: Launcher,
        workload: Workload,
        schedule: Schedule,
    ) -> None:
        self._results, self._settings, self._folder = results, results.settings, folder
        self._launcher, self._workload, self._schedule = launcher, workload, schedule
        self.resumption = max((one.resumption + 1 for one in results.starts), default=0)

    @contextlib.asynccontextmanager
    async def engine(
        self, name: str, stage: Stage, deployment: Deployment, admin: bool = False
    ) -> AsyncIterator[Gateway]:
        logger.info("Starting %s (%s).%s", name, stage, self._schedule.time_left())
        began = time.monotonic()
        async with self._launcher.serving(
            deployment, self._folder.next_log(name), admin
        ) as gateway:
            ready = time.monotonic() - began
            self._results.starts.append(
                Start(
                    candidate=name, stage=stage, seconds_to_ready=ready, resumption=self.resumption
                )
            )
            yield gateway

    @contextlib.asynccontextmanager
    async def verifying(self) -> AsyncIterator[None]:
        began = time.monotonic()
        yield
        self._results.starts[-1].verify_seconds = time.monotonic() - began

    async def warm_up(self, gateway: Gateway, pin: Tokens | None = None) -> None:
        """With K at `pin`, so that the drafter runs too. A gateway runs each K as it starts."""
        meter = Meter(gateway, self._settings, self._workload)
        if self._results.prompts is None:
            self._results.prompts = await meter.choose_prompts()
            logger.info("Sample: %s.", self._results.prompts.sample)
            if too_long := self._results.prompts.too_long:
                logger.warning("%s", describe_too_long(too_long))
        if pin is not None:
            await gateway.speculation(pin=pin)
        await meter.warm_up(self._results.prompts)

    async def rounds(self, gateway: Gateway, tokens: Tokens, count: int) -> None:
        if count:
            await self.warm_up(gateway)
        for _ in range(count):
            await self.round(gateway, [tokens], pinned=False)

    async def round(self, gateway: Gateway, values: Sequence[Tokens], pinned: bool) -> None:
        """The values take turns at each load. Their order reverses, to cancel a steady drift."""
        start = self._results.starts[-1]
        alike = (r for r in self._results.runs if r.candidate == start.candidate)
        number = max((run.repeat + 1 for run in alike if run.stage == start.stage), default=0)
        order = [tokens for tokens in values if tokens != 0]
        if 0 in values:  # In the middle, K=0 is nearest to all the others.
            order.insert(len(order) // 2, 0)
        for place, level in enumerate(self._settings.levels):
            for tokens in order[:: -1 if (number + place) % 2 else 1]:
                if pinned:
                    await gateway.speculation(pin=tokens)
                await self._run(gateway, tokens, level, number)
        start.rounds.append(number)
        self.save()

    async def _run(self, gateway: Gateway, tokens: Tokens, level: Level, number: int) -> None:
        results, settings, start = self._results, self._settings, self._results.starts[-1]
        assert results.prompts is not None
        measured = await Meter(gateway, settings, self._workload).measure(results.prompts, level)
        figures = figures_of(measured)
        results.runs.append(
            Run(
                candidate=start.candidate,
                stage=start.stage,
                tokens=tokens,
                concurrency=None if settings.open_requests else int(level),
                pace=level if settings.open_requests else None,
                rate=measured.rate,
                repeat=number,
                start=len(results.starts) - 1,
                behind=measured.behind,
                seconds=measured.load.seconds,
                output_tokens=measured.load.tokens,
                figures=figures,
                counters=dataclasses.asdict(measured.load.counters),
            )
        )
        self.save()
        name = BASELINE if start.stage == "baseline" else f"{start.candidate} at K={tokens}"
        logger.info(
            "Run %d, %s, %s %g: %.1f tokens/s, %.1f ms a token.%s",
            *(len(results.runs), name, settings.level_name, level),
            *(figures.tokens_per_second, figures.token_ms, self._schedule.time_left()),
        )

    def save(self) -> None:
        self._results.seconds = self._schedule.seconds
        self._folder.save(self._results)
