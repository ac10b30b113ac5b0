"""The order of a tuning run. Every step is saved, and skipped if it was done before."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator

from drafters import releases

from ...errors import DraftgateError
from ...workloads import Workload
from ..client.context_filter import fitting
from ..client.spec import DEFAULT_MAX_TOKENS
from ..launch.launcher import EngineFailed, Gateway, Launcher
from ..verify.cases import Case, VerifyOptions, cases_for
from ..verify.collect import collect_drafting, collect_reference, with_history
from ..verify.compare import Comparator
from .candidates import with_stated_lookup, with_tokens
from .comparison import NO_DRAFTER, Comparison, Setting
from .folder import OutputFolder
from .lookup import next_with_lookup
from .measure import used_prompts
from .ranking import Ranking
from .results import BASELINE, Candidate, Results, Tokens, label
from .runner import Runner
from .schedule import MIN_IN_A_ROUND, Schedule
from .sweep import KSweep

logger = logging.getLogger(__name__)


class Tuner:
    def __init__(
        self,
        results: Results,
        folder: OutputFolder,
        launcher: Launcher,
        workload: Workload,
        budget: float | None,
    ) -> None:
        self._results, self._workload = results, workload
        settings = self._settings = results.settings
        self._verify = VerifyOptions(
            requests=min(VerifyOptions.requests, max(settings.levels.values())),
            max_tokens=settings.max_tokens or DEFAULT_MAX_TOKENS,
            samples=settings.samples,
            tie_margin=settings.tie_margin,
            chat=settings.chat,
            show_prompts=settings.show_prompts,
        )
        self._schedule = Schedule(results, self._verify, budget)
        self._runner = Runner(results, folder, launcher, workload, self._schedule)

    async def run(self) -> None:
        for line in self._schedule.plan():
            logger.info("%s", line)
        try:
            await self._find_winner()
        finally:
            self._runner.save()

    async def _find_winner(self) -> None:
        """Loop until the winner is confirmed: a fresh start or a baseline pass may change it."""
        results = self._results
        while True:
            candidate = next((one for one in results.candidates if one.status == "waiting"), None)
            if self._needs_baseline(candidate):
                await self._baseline_pass()
            elif candidate:
                with self._recording_failure(candidate):
                    await self._sweep(candidate)
            elif self._reopen():
                continue
            elif with_lookup := next_with_lookup(results):
                results.candidates.append(with_lookup)
            elif (winner := Ranking.of(results).winner()) and winner[0].status == "swept":
                await self._confirm(winner[0], winner[1].tokens)
            elif self._crosses_starts() and Comparison(results).baseline_starts() < 2:
                await self._baseline_pass()  # It shows how far two starts differ.
            else:
                return

    def _needs_baseline(self, upcoming: Candidate | None) -> bool:
        """Whether to start the engine with no drafter now. Mostly K=0 stands in for it."""
        results = self._results
        resumptions = Comparison(results).resumptions(NO_DRAFTER)
        if self._runner.resumption in resumptions:
            return False
        if any(one.rounds for one in results.starts if one.resumption == self._runner.resumption):
            return True
        # After a first failure, this shows whether the model itself starts.
        if not resumptions and (
            not upcoming or any(c.status == "failed" for c in results.candidates)
        ):
            return True
        return upcoming is not None and not self._k0_may_stand_in(upcoming)

    def _k0_may_stand_in(self, candidate: Candidate) -> bool:
        """On a GPU it never does: a drafter also changes the scheduling and the CUDA graphs."""
        return (
            candidate.steered
            and candidate.deployment.engine == self._results.baseline.engine
            and releases.installed_platform() not in ("rocm", "cuda")
        )

    def _crosses_starts(self) -> bool:
        competing = {one.name for one in self._results.candidates if one.competes}
        starts = (one for one in self._results.starts if one.candidate in competing)
        return any(one.rounds and not one.k0_is_baseline for one in starts)

    async def _baseline_pass(self) -> None:
        async with self._runner.engine(BASELINE, "baseline", self._results.baseline) as gateway:
            await self._runner.rounds(gateway, 0, self._settings.baseline_repeats)

    async def _sweep(self, candidate: Candidate) -> None:
        def sweep() -> KSweep:
            return KSweep(self._results, candidate, self._runner.resumption)

        began, steered = time.monotonic(), candidate.steered
        if sweep().next_round() and self._schedule.has_room_for_a_sweep():
            deployment = with_stated_lookup(candidate.deployment)
            async with self._runner.engine(candidate.name, "sweep", deployment, steered) as gateway:
                start = self._results.starts[-1]
                if steered:
                    skips = (await gateway.speculation(pin=0))["baseline"] == "k0_drafter_off"
                    start.k0_is_baseline = skips and self._k0_may_stand_in(candidate)
                await self._runner.warm_up(gateway, candidate.tokens[-2] if steered else None)
                while values := sweep().next_round():
                    fit = int(min(len(values), self._schedule.passes_that_fit(began)))
                    least = min(len(values), MIN_IN_A_ROUND)
                    if start.rounds and fit < least:
                        break
                    await self._runner.round(gateway, values[: max(fit, least)], pinned=steered)
        candidate.omitted = sweep().omitted()
        measured = len(candidate.omitted) < len(candidate.tokens)
        candidate.status = "swept" if measured else "skipped"
        candidate.reason = None if measured else "The budget had no room for it."
        if sweep().is_stranded():
            candidate.status, candidate.reason = "skipped", "The budget had no room for it."
        for one in candidate.omitted:
            logger.info("%s: %s.", label(candidate.name, one.tokens), one.reason)

    async def _confirm(self, candidate: Candidate, tokens: Tokens) -> None:
        """A gain that rests on two starts is measured on these two as well."""
        comparison, auto = Comparison(self._results), tokens == "auto"
        crosses = comparison.reference(Setting(candidate.name, "sweep", tokens)) != NO_DRAFTER
        earlier = comparison.resumptions(Setting(candidate.name, "confirm", tokens))
        done = sum(number in comparison.resumptions(NO_DRAFTER) for number in earlier)
        deployment = with_tokens(candidate.deployment, tokens)
        options = dataclasses.replace(
            self._verify, assume_drafting=not tokens, lookup=candidate.looks_up
        )
        with self._recording_failure(candidate):
            async with self._runner.engine(candidate.name, "confirm", deployment, auto) as gateway:
                await self._runner.rounds(
                    gateway, tokens, crosses * (self._settings.repeats - done)
                )
                cases = await self._cases(gateway, options)
                async with self._runner.verifying():
                    actual = await collect_drafting(gateway, cases, auto)
        if candidate.status == "failed":
            return
        async with self._runner.engine(BASELINE, "baseline", self._results.baseline) as gateway:
            await self._runner.rounds(gateway, 0, crosses * self._settings.baseline_repeats)
            async with self._runner.verifying():
                expected = await collect_reference(gateway.endpoint, gateway.model, cases)
            if failure := next((one.failure for one in expected.values() if one.failure), None):
                raise gateway.failed(f"The baseline failed as the reference: {failure}.")
        candidate.verification = Comparator(cases, actual, expected, options).verification()
        candidate.verified_tokens = tokens
        failed = [check for check in candidate.verification.checks if check.verdict == "fails"]
        candidate.status = "rejected" if failed else "confirmed"
        if failed:
            candidate.reason = f"It failed the check {failed[0].name!r}. {failed[0].message}"
            self._reopen(pruned=True)
        logger.info("%s: verification %s.", candidate.name, candidate.verification.verdict)
        self._runner.save()

    async def _cases(self, gateway: Gateway, options: VerifyOptions) -> dict[str, Case]:
        """They all have one length, which may not fit a prompt whose own answer is shorter."""
        prompts = self._results.prompts
        assert prompts is not None
        length = self._settings.max_tokens or min(options.max_tokens, max(prompts.output_tokens))
        used, server = used_prompts(self._workload, prompts), (gateway.endpoint, gateway.model)
        fitted = await fitting(*server, used, options.requests, length, options.chat)
        try:
            whole = await with_history(*server, fitted.prompts, length)
        except DraftgateError as error:  # It fails this candidate, and not the whole run.
            raise gateway.failed(str(error)) from error
        return cases_for(whole, dataclasses.replace(options, max_tokens=length))

    def _reopen(self, pruned: bool = False) -> bool:
        """Sweep a candidate again if an interruption left it with no baseline, or if its gain is
        in doubt. Its first sweep cannot tell that where the baseline is measured after it.

        With `pruned`, a rival has dropped out, so what was pruned against it gets its runs.
        """
        reopened = False
        for other in (one for one in self._results.candidates if one.status == "swept"):
            sweep = KSweep(self._results, other, self._runner.resumption)
            if pruned:
                due = bool(sweep.next_round())
            else:
                due = sweep.is_stranded() or (
                    sweep.gain_is_in_doubt() and self._schedule.has_room_for_a_sweep()
                )
            if due:
                other.status, reopened = "waiting", True
        return reopened

    @contextlib.contextmanager
    def _recording_failure(self, candidate: Candidate) -> Iterator[None]:
        try:
            yield
        except EngineFailed as failure:
            candidate.status, candidate.reason = "failed", str(failure)
            logger.warning("%s failed, and the others go on. %s", candidate.name, failure)
            self._reopen(pruned=True)
        self._runner.save()
