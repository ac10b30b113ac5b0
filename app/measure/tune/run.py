"""Carry out a tuning run: start the engines, measure and verify on them, and save each result."""

import asyncio
import contextlib
import logging
import math
import shlex
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from ...config import Deployment
from ...errors import DraftgateError
from ...utils.text import printable
from ...workloads import Workload
from ..client.context_filter import describe_too_long
from ..launch.launcher import EngineFailed, Gateway, Launcher, run_to_end
from ..verify.collect import collect_drafting, collect_reference, with_stated_lookup
from ..verify.compare import Comparator
from .conclude import conclude
from .decisions import Decisions
from .folder import DEPLOYMENT, OUTPUTS, REPORT, TABLE, OutputFolder
from .measure import Meter, verify_options
from .ranking import Ranking
from .report.files import deployment_file, table_file
from .report.page import PLAIN, Page, report_file
from .report.text import summary
from .results import BASELINE, Candidate, K, Level, Prompts, Results, Run, Stage, Start, label
from .schedule import Schedule, describe_enough

logger = logging.getLogger(__name__)

_RESUME = "Run the same command, without --overwrite, to resume."


def tune(
    planned: Results,
    folder: OutputFolder,
    launcher: Launcher,
    workload: Workload,
    budget: float | None,
) -> Results:
    """Run the plan, or what is left of it in the folder, up to the recommendation."""
    results = folder.resume(planned)
    if results.recommendation and not folder.is_finished(results):
        return results  # Only its files are left to write.
    if results.runs:
        logger.info("Resuming after %d runs.", len(results.runs))
    if lost := len(results.runs) - len(results.counted_runs()):
        logger.info("%d of them are not part of a finished round, so they do not count.", lost)
    schedule = Schedule(results, budget)
    try:
        has_winner = run_to_end(_Tuner(results, folder, launcher, workload, schedule).run())
    except KeyboardInterrupt:
        logger.info("%d runs are saved. %s", len(results.runs), _RESUME)
        raise
    if not has_winner or any(one.is_unfinished for one in results.candidates):
        results.enough_seconds = schedule.enough_seconds()
    if not has_winner:
        folder.save(results)
        lacks_data = Ranking.of(results).lacks_data()
        missing = (
            "there were enough runs for an interval" if lacks_data else "the winner was verified"
        )
        raise DraftgateError(
            f"The budget ran out before {missing}, so there is no recommendation. {_RESUME} "
            + describe_enough(results.enough_seconds or 0, folder.budget_flag)
        )
    conclude(results)
    if results.replaces_outputs and (place := folder.set_aside(OUTPUTS)):
        logger.info("The earlier recommendation is now in %s.", printable(str(place)))
    results.replaces_outputs = False
    folder.save(results)
    return results


def write_outputs(results: Results, folder: OutputFolder, page: Page = PLAIN) -> list[str]:
    """Return the lines to print: the summary, and where the files are."""
    lines = list(summary(results))
    if results.enough_seconds:
        lines.append(
            "The budget left some settings out. Run the same command again to measure them. "
            + describe_enough(results.enough_seconds, folder.budget_flag)
        )
    lines += [f"Report: {folder.path / REPORT}"]
    if deployment := deployment_file(results):
        folder.write_if_missing(DEPLOYMENT, deployment)
        path = shlex.quote(str(folder.path / DEPLOYMENT))
        lines.append(f"Serve:  draftgate serve --config {path}")
    folder.write_if_missing(TABLE, table_file(results))
    # The report comes last, because it marks the run as finished.
    folder.write_if_missing(REPORT, report_file(results, page))
    return lines


class _Tuner:
    """One engine runs at a time, so the last of `results.starts` is always the running one."""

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
        self._decisions = Decisions(results, schedule)

    async def run(self) -> bool:
        """Return whether the budget was enough for a recommendation."""
        for line in self._schedule.describe_plan():
            logger.info("%s", line)
        try:
            while step := self._decisions.next_step():
                if step.candidate is None:
                    # It is never cut short, because the rounds before it count only against it.
                    baseline = self._results.baseline
                    async with self._engine(BASELINE, "baseline", baseline) as gateway:
                        await self._fixed_rounds(gateway, 0, self._settings.baseline_repeats)
                elif step.stage == "sweep":
                    with self._dropping_on_failure(step.candidate):
                        await self._in_time(partial(self._sweep, step.candidate))
                        self._end_sweep(step.candidate)
                elif not await self._in_time(partial(self._confirm, step.candidate, step.k)):
                    return False
                self._save()
        finally:
            self._save()
        return not Ranking.of(self._results).lacks_data()

    async def _in_time(self, work: Callable[[], Awaitable[None]]) -> bool:
        """Return whether it finished. The budget never cuts a resumption's first piece of work."""
        seconds = self._schedule.remaining() if self._decisions.has_progressed else math.inf
        if seconds <= 0:
            return False
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(work(), None if seconds == math.inf else seconds)
            return True
        return False

    async def _sweep(self, candidate: Candidate) -> None:
        decisions, began, steered = self._decisions, self._schedule.seconds, candidate.steered
        if decisions.is_worth_a_start(candidate):
            async with self._engine(
                candidate.name, "sweep", candidate.deployment, steered
            ) as gateway:
                if steered:
                    skips_drafter = (await gateway.speculation(pin=0))[
                        "baseline"
                    ] == "k0_drafter_off"
                    is_baseline = skips_drafter and decisions.k0_may_be_baseline(candidate)
                    self._results.starts[-1].k0_is_baseline = is_baseline
                # The last value is `auto`, and the largest K before it warms the drafter up too.
                await self._warm_up(gateway, pin=candidate.tokens[-2:][0] if steered else None)
                while values := decisions.next_round(candidate, began):
                    await self._round(gateway, values, pin=steered)
                    decisions.has_progressed = True

    def _end_sweep(self, candidate: Candidate) -> None:
        self._decisions.end_sweep(candidate)
        for reason in dict.fromkeys(one.reason for one in candidate.omitted):
            values = (str(one.tokens) for one in candidate.omitted if one.reason == reason)
            logger.info("%s at K = %s: %s.", candidate.name, ", ".join(values), reason)

    async def _confirm(self, candidate: Candidate, k: K) -> None:
        """Start the winner afresh, and verify it and its lookup against the baseline."""
        rounds, baseline_rounds = self._decisions.rounds_to_confirm(candidate, k)
        deployment, auto = candidate.served(k), k == "auto"
        deployment = with_stated_lookup(deployment) if candidate.looks_up else deployment
        options = verify_options(self._settings)
        options = replace(options, assume_drafting=not k, lookup=candidate.looks_up)
        with self._dropping_on_failure(candidate):
            async with self._engine(candidate.name, "confirm", deployment, auto) as gateway:
                await self._fixed_rounds(gateway, k, rounds)
                prompts = await self._prompts(gateway)
                cases = await self._meter(gateway).verification_cases(prompts, options)
                with self._timing_verification():
                    actual = await collect_drafting(gateway, cases, auto)
        if candidate.status == "failed":
            return
        async with self._engine(BASELINE, "baseline", self._results.baseline) as gateway:
            await self._fixed_rounds(gateway, 0, baseline_rounds)
            with self._timing_verification():
                expected = await collect_reference(gateway.endpoint, gateway.model, cases)
            if failure := next((one.failure for one in expected.values() if one.failure), None):
                raise gateway.failed(f"The baseline gave no answers to verify against: {failure}.")
        verification = Comparator(cases, actual, expected, options).verification()
        candidate.verification, candidate.verified_tokens = verification, k
        self._decisions.has_progressed = True
        if failed := next((one for one in verification.checks if one.verdict == "fails"), None):
            reason = f"It failed the check {failed.name!r}. {failed.message}"
            self._decisions.drop(candidate, "rejected", reason)
        else:
            candidate.status = "confirmed"
        logger.info("%s: verification %s.", candidate.name, verification.verdict)

    @contextlib.asynccontextmanager
    async def _engine(
        self, name: str, stage: Stage, deployment: Deployment, admin: bool = False
    ) -> AsyncIterator[Gateway]:
        purpose = {"baseline": "", "sweep": " to sweep K", "confirm": " to confirm it"}[stage]
        logger.info("Starting %s%s.%s", label(name), purpose, self._schedule.describe_time_left())
        began, resumption = self._schedule.seconds, self._decisions.resumption
        async with self._launcher.serving(
            deployment, self._folder.next_log(name), admin
        ) as gateway:
            ready = self._schedule.seconds - began
            self._results.starts.append(
                Start(candidate=name, stage=stage, seconds_to_ready=ready, resumption=resumption)
            )
            yield gateway

    def _meter(self, gateway: Gateway) -> Meter:
        return Meter(gateway, self._settings, self._workload)

    async def _prompts(self, gateway: Gateway) -> Prompts:
        """The first engine chooses them. That is the baseline, or a candidate pinned to K=0."""
        if self._results.prompts is None:
            self._results.prompts = await self._meter(gateway).choose_prompts()
            logger.info("Sample: %s.", self._results.prompts.sample)
            if too_long := self._results.prompts.too_long:
                logger.warning("%s", describe_too_long(too_long))
        return self._results.prompts

    async def _warm_up(self, gateway: Gateway, pin: K | None = None) -> None:
        """One K is enough, because a gateway runs each of its values once as it starts."""
        prompts = await self._prompts(gateway)
        if pin is not None:
            await gateway.speculation(pin=pin)
        await self._meter(gateway).warm_up(prompts)

    async def _fixed_rounds(self, gateway: Gateway, k: K, count: int) -> None:
        """Measure an engine at the K that it was started with."""
        if count:
            await self._warm_up(gateway)
        for _ in range(count):
            await self._round(gateway, [k], pin=False)

    async def _round(self, gateway: Gateway, values: Sequence[K], pin: bool) -> None:
        """The values take turns at each level. Their order reverses, to cancel a steady drift."""
        start = self._results.starts[-1]
        alike = (run for run in self._results.runs if run.candidate == start.candidate)
        repeat = max((run.repeat + 1 for run in alike if run.stage == start.stage), default=0)
        order = [k for k in values if k != 0]
        if 0 in values:  # In the middle, K=0 is nearest in time to all the others.
            order.insert(len(order) // 2, 0)
        for place, level in enumerate(self._settings.levels):
            for k in order[:: -1 if (repeat + place) % 2 else 1]:
                if pin:
                    await gateway.speculation(pin=k)
                await self._measure(gateway, k, level, repeat)
        start.rounds.append(repeat)
        self._save()

    async def _measure(self, gateway: Gateway, k: K, level: Level, repeat: int) -> None:
        results, settings, start = self._results, self._settings, self._results.starts[-1]
        measured = await self._meter(gateway).measure(await self._prompts(gateway), level)
        run = Run(
            candidate=start.candidate,
            stage=start.stage,
            tokens=k,
            concurrency=None if settings.open_requests else int(level),
            pace=level if settings.open_requests else None,
            rate=measured.rate,
            repeat=repeat,
            start=len(results.starts) - 1,
            behind=measured.behind,
            seconds=measured.load.seconds,
            output_tokens=measured.load.tokens,
            figures=measured.figures,
            counters=measured.load.counters,
            relative_tpot=measured.relative_tpot,
        )
        results.runs.append(run)
        self._save()
        name = label(BASELINE) if start.stage == "baseline" else f"{start.candidate} at K={k}"
        logger.info(
            "Run %d, %s, %s %g: %.1f tokens/s, TPOT %.1f ms.%s",
            *(len(results.runs), name, settings.level_name, level),
            *(run.figures.tokens_per_second, run.figures.token_ms),
            self._schedule.describe_time_left(),
        )

    @contextlib.contextmanager
    def _timing_verification(self) -> Iterator[None]:
        began = self._schedule.seconds
        yield
        self._results.starts[-1].verify_seconds = self._schedule.seconds - began

    @contextlib.contextmanager
    def _dropping_on_failure(self, candidate: Candidate) -> Iterator[None]:
        try:
            yield
        except EngineFailed as failure:
            logger.warning("%s failed, so tuning goes on without it. %s", candidate.name, failure)
            self._decisions.drop(candidate, "failed", str(failure))

    def _save(self) -> None:
        self._results.seconds = self._schedule.seconds
        self._folder.save(self._results)
