"""The order of a tuning run. Every step is saved, and skipped if it was done before."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import AsyncIterator, Iterator, Sequence

from ...config import Deployment
from ..client.context_filter import describe_too_long
from ..launch.launcher import EngineFailed, Gateway, Launcher
from ..verify.cases import VerifyOptions, cases_for
from ..verify.collect import collect_drafting, collect_reference
from ..verify.compare import Comparator
from ..workloads import Prompt
from .candidates import with_stated_lookup, with_tokens
from .folder import OutputFolder
from .lookup import next_with_lookup
from .measure import Meter, figures_of, used_prompts
from .objective import Objective
from .ranking import Ranking
from .results import BASELINE, Candidate, Results, Run, Stage, Start, Tokens, label
from .schedule import Schedule
from .sweep import KSweep

logger = logging.getLogger(__name__)


class Tuner:
    def __init__(
        self,
        results: Results,
        folder: OutputFolder,
        launcher: Launcher,
        workload: Sequence[Prompt],
        budget: float | None,
    ) -> None:
        self._results, self._folder = results, folder
        self._launcher, self._workload = launcher, workload
        settings = self._settings = results.settings
        self._verify = VerifyOptions(
            requests=min(VerifyOptions.requests, max(settings.requests.values())),
            max_tokens=settings.max_tokens,
            samples=settings.samples,
            tie_margin=settings.tie_margin,
            chat=settings.chat,
            show_prompts=settings.show_prompts,
        )
        self._schedule = Schedule(results, self._verify, budget)

    async def run(self) -> None:
        for line in self._schedule.plan():
            logger.info("%s", line)
        try:
            await self._baseline_pass(1)
            await self._find_winner()
        finally:
            self._save()

    async def _find_winner(self) -> None:
        """Loop until the winner is confirmed: a fresh start or a baseline pass may change it."""
        while True:
            waiting = (one for one in self._results.candidates if one.status == "waiting")
            if candidate := next(waiting, None):
                with self._recording_failure(candidate):
                    await self._sweep(candidate)
                continue
            if with_lookup := next_with_lookup(self._results):
                self._results.candidates.append(with_lookup)
                continue
            winner = Ranking(self._results, Objective.of(self._settings)).winner()
            if winner and winner[0].status == "swept":
                await self._confirm(winner[0], winner[1].tokens)
            elif self._baseline_passes() < 2:
                await self._baseline_pass(2)
            else:
                return

    async def _baseline_pass(self, number: int) -> None:
        if self._baseline_passes() < number:
            async with self._engine(BASELINE, "baseline", self._results.baseline) as gateway:
                await self._rounds(gateway, 0, number * self._settings.baseline_repeats)

    def _baseline_passes(self) -> int:
        return len(self._results.rounds(BASELINE, "baseline", 0)) // self._settings.baseline_repeats

    async def _sweep(self, candidate: Candidate) -> None:
        sweep, end = KSweep(self._results, candidate), self._schedule.share_ends()
        steered = len(candidate.tokens) > 1
        if end is not None and sweep.next() is not None:
            deployment = with_stated_lookup(candidate.deployment)
            async with self._engine(candidate.name, "sweep", deployment, steered) as gateway:
                warm: set[Tokens] = set()
                while (tokens := sweep.next()) is not None:
                    if warm and not self._schedule.has_a_round_before(end):
                        break
                    if steered:
                        await gateway.speculation(pin=tokens)
                    if tokens not in warm:
                        await self._warm_up(gateway, whole=not warm)
                        warm.add(tokens)
                    await self._round(gateway, tokens, sweep.repeats(tokens))
        candidate.omitted = sweep.omitted()
        measured = len(candidate.omitted) < len(candidate.tokens)
        candidate.status = "swept" if measured else "skipped"
        candidate.reason = None if measured else "The budget had no room for it."
        for one in candidate.omitted:
            logger.info("%s: %s.", label(candidate.name, one.tokens), one.reason)

    async def _confirm(self, candidate: Candidate, tokens: Tokens) -> None:
        """The baseline's next pass is also the reference for the winner's output."""
        assert self._results.prompts is not None
        options = dataclasses.replace(
            self._verify, assume_drafting=not tokens, lookup=candidate.looks_up
        )
        prompts = used_prompts(self._workload, self._results.prompts)[: options.requests]
        cases, auto = cases_for(prompts, options), tokens == "auto"
        deployment = with_tokens(candidate.deployment, tokens)
        with self._recording_failure(candidate):
            async with self._engine(candidate.name, "confirm", deployment, auto) as gateway:
                await self._rounds(gateway, tokens, self._settings.repeats)
                async with self._verifying():
                    actual = await collect_drafting(gateway, cases, auto)
        if candidate.status == "failed":
            return
        repeats = (self._baseline_passes() + 1) * self._settings.baseline_repeats
        async with self._engine(BASELINE, "baseline", self._results.baseline) as gateway:
            await self._rounds(gateway, 0, repeats)
            async with self._verifying():
                expected = await collect_reference(gateway.endpoint, gateway.model, cases)
            if failure := next((one.failure for one in expected.values() if one.failure), None):
                raise gateway.failed(f"The baseline failed as the reference: {failure}.")
        candidate.verification = Comparator(cases, actual, expected, options).verification()
        failed = [check for check in candidate.verification.checks if check.verdict == "fails"]
        candidate.status = "rejected" if failed else "confirmed"
        if failed:
            candidate.reason = f"It failed the check {failed[0].name!r}. {failed[0].message}"
            self._reopen()
        logger.info("%s: verification %s.", candidate.name, candidate.verification.verdict)
        self._save()

    def _reopen(self) -> None:
        """A candidate has dropped out, so the values of K pruned against it get their runs."""
        for other in self._results.candidates:
            if other.status == "swept" and KSweep(self._results, other).next() is not None:
                other.status = "waiting"
        self._save()

    @contextlib.asynccontextmanager
    async def _engine(
        self, name: str, stage: Stage, deployment: Deployment, admin: bool = False
    ) -> AsyncIterator[Gateway]:
        logger.info("Starting %s (%s).%s", name, stage, self._schedule.time_left())
        began = time.monotonic()
        async with self._launcher.serving(
            deployment, self._folder.next_log(name), admin
        ) as gateway:
            ready = time.monotonic() - began
            self._results.starts.append(Start(candidate=name, stage=stage, seconds_to_ready=ready))
            yield gateway

    @contextlib.asynccontextmanager
    async def _verifying(self) -> AsyncIterator[None]:
        began = time.monotonic()
        yield
        self._results.starts[-1].verify_seconds = time.monotonic() - began

    @contextlib.contextmanager
    def _recording_failure(self, candidate: Candidate) -> Iterator[None]:
        try:
            yield
        except EngineFailed as failure:
            candidate.status, candidate.reason = "failed", str(failure)
            logger.warning("%s failed, and the others go on. %s", candidate.name, failure)
            self._reopen()
        self._save()

    async def _warm_up(self, gateway: Gateway, whole: bool) -> None:
        meter = Meter(gateway, self._settings, self._workload)
        if self._results.prompts is None:
            self._results.prompts = await meter.choose_prompts()
            if too_long := self._results.prompts.too_long:
                logger.warning("%s", describe_too_long(too_long))
            whole = self._settings.ignore_eos  # Else `choose_prompts` has just run a full batch.
        await meter.warm_up(self._results.prompts, whole)

    async def _rounds(self, gateway: Gateway, tokens: Tokens, total: int) -> None:
        start = self._results.starts[-1]
        done = len(self._results.rounds(start.candidate, start.stage, tokens))
        if done < total:
            await self._warm_up(gateway, whole=True)
        for repeat in range(done, total):
            await self._round(gateway, tokens, repeat)

    async def _round(self, gateway: Gateway, tokens: Tokens, repeat: int) -> None:
        results, start = self._results, self._results.starts[-1]
        assert results.prompts is not None
        earlier = results.runs_of(start.candidate, start.stage, tokens)
        for level in self._settings.requests:
            if any((run.repeat, run.concurrency) == (repeat, level) for run in earlier):
                continue
            run = await Meter(gateway, self._settings, self._workload).measure(
                results.prompts, level
            )
            figures = figures_of(run)
            results.runs.append(
                Run(
                    candidate=start.candidate,
                    stage=start.stage,
                    tokens=tokens,
                    concurrency=level,
                    repeat=repeat,
                    seconds=run.seconds,
                    output_tokens=run.tokens,
                    figures=figures,
                    counters=dataclasses.asdict(run.counters),
                )
            )
            self._save()
            logger.info(
                "Run %d, %s, concurrency %d: %.1f tokens/s, %.1f ms a token.%s",
                *(len(results.runs), label(start.candidate, tokens), level),
                *(figures.tokens_per_second, figures.token_ms, self._schedule.time_left()),
            )

    def _save(self) -> None:
        self._results.seconds = self._schedule.seconds
        self._folder.save(self._results)
