"""The order of a tuning run. Every step is saved, and skipped if it was done before."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import AsyncIterator, Iterator, Sequence

from ...config import Deployment
from ..client.context_filter import describe_too_long
from ..launch.launcher import EngineFailed, Gateway, Launcher
from ..verify.cases import Options, trials_for
from ..verify.collect import record_drafting, record_reference
from ..verify.compare import Judge
from ..workloads import Prompt
from .candidates import with_stated_lookup, with_tokens
from .folder import Folder
from .lookup import next_with_lookup
from .measure import Meter, figures_of, used_prompts
from .objective import Objective
from .ranking import Standings
from .results import BASELINE, Candidate, Results, Run, Stage, Start, Tokens, label
from .schedule import Schedule
from .sweep import Sweep

logger = logging.getLogger(__name__)


class Tuner:
    def __init__(
        self,
        results: Results,
        folder: Folder,
        launcher: Launcher,
        workload: Sequence[Prompt],
        budget: float | None,
    ) -> None:
        self._results, self._folder = results, folder
        self._launcher, self._workload = launcher, workload
        settings = self._settings = results.settings
        self._verify = Options(
            requests=min(Options.requests, max(settings.requests.values())),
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
            await self._visit_baseline(1)
            await self._settle()
        finally:
            self._save()

    async def _settle(self) -> None:
        """Each fresh start, and the drift that the baseline then shows, may change the winner."""
        while True:
            waiting = (one for one in self._results.candidates if one.status == "waiting")
            if candidate := next(waiting, None):
                with self._surviving(candidate):
                    await self._sweep(candidate)
                continue
            if with_lookup := next_with_lookup(self._results):
                self._results.candidates.append(with_lookup)
                continue
            winner = Standings(self._results, Objective.of(self._settings)).winner()
            if winner and winner[0].status == "swept":
                await self._confirm(winner[0], winner[1].tokens)
            elif self._visits() < 2:
                await self._visit_baseline(2)
            else:
                return

    async def _visit_baseline(self, visit: int) -> None:
        if self._visits() < visit:
            async with self._engine(BASELINE, "baseline", self._results.baseline) as gateway:
                await self._rounds(gateway, 0, visit * self._settings.baseline_repeats)

    def _visits(self) -> int:
        return len(self._results.rounds(BASELINE, "baseline", 0)) // self._settings.baseline_repeats

    async def _sweep(self, candidate: Candidate) -> None:
        sweep, end = Sweep(self._results, candidate), self._schedule.share_ends()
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
        """The baseline's next visit is also the reference for the winner's output."""
        assert self._results.prompts is not None
        options = dataclasses.replace(
            self._verify, assume_drafting=not tokens, lookup=candidate.looks_up
        )
        prompts = used_prompts(self._workload, self._results.prompts)[: options.requests]
        trials, auto = trials_for(prompts, options), tokens == "auto"
        deployment = with_tokens(candidate.deployment, tokens)
        with self._surviving(candidate):
            async with self._engine(candidate.name, "confirm", deployment, auto) as gateway:
                await self._rounds(gateway, tokens, self._settings.repeats)
                async with self._verifying():
                    ours = await record_drafting(gateway, trials, auto)
        if candidate.status == "failed":
            return
        repeats = (self._visits() + 1) * self._settings.baseline_repeats
        async with self._engine(BASELINE, "baseline", self._results.baseline) as gateway:
            await self._rounds(gateway, 0, repeats)
            async with self._verifying():
                theirs = await record_reference(gateway.endpoint, gateway.model, trials)
            if failure := next((one.failure for one in theirs.values() if one.failure), None):
                raise gateway.failed(f"The baseline failed as the reference: {failure}.")
        candidate.verification = Judge(trials, ours, theirs, options).verification()
        failed = [check for check in candidate.verification.checks if check.verdict == "fails"]
        candidate.status = "rejected" if failed else "confirmed"
        if failed:
            candidate.reason = f"It failed the check {failed[0].name!r}. {failed[0].message}"
            self._reopen()
        logger.info("%s: verification %s.", candidate.name, candidate.verification.verdict)
        self._save()

    def _reopen(self) -> None:
        """What was pruned for being behind a leader may be the best, now that the leader is out."""
        for other in self._results.candidates:
            if other.status == "swept" and Sweep(self._results, other).next() is not None:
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
    def _surviving(self, candidate: Candidate) -> Iterator[None]:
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
            whole = self._settings.ignore_eos  # Else finding the lengths was a whole batch.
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
