"""Decide what a tuning run does next. Nothing here starts an engine or writes a file."""

from typing import NamedTuple

from drafters import releases

from ...config.export import with_drafter
from .comparison import Comparison
from .ranking import Ranking
from .results import BASELINE_SETTING, Candidate, K, Results, Setting, Stage, Status
from .schedule import Schedule
from .sweep import KSweep


class Step(NamedTuple):
    stage: Stage
    # The baseline has no candidate, and only a confirmation has a K.
    candidate: Candidate | None = None
    k: K = 0


class Decisions:
    """They follow from the results and the time that is left, and set each candidate's status."""

    def __init__(self, results: Results, schedule: Schedule) -> None:
        self._results, self._schedule = results, schedule
        self.resumption = max((one.resumption + 1 for one in results.starts), default=0)
        # Whatever the budget is, each resumption adds a round if it needs one, or else verifies.
        self._needs_a_round = results.recommendation is not None or Ranking.of(results).lacks_data()
        self.has_progressed = False
        self._reopen_unfinished()

    def _reopen_unfinished(self) -> None:
        """Give what an earlier budget left out another chance."""
        results = self._results
        results.replaces_outputs |= results.recommendation is not None
        results.recommendation = results.enough_seconds = None
        # The lookup is added again, to whichever candidate leads by then.
        started = {one.candidate for one in results.starts}
        results.candidates = [
            one
            for one in results.candidates
            if not (one.adds_lookup_to and one.is_unfinished and one.name not in started)
        ]
        for one in results.candidates:
            if one.is_unfinished:
                one.status, one.reason = "waiting", None

    def next_step(self) -> Step | None:
        """None once the run is over. Any step may change the winner, which is then confirmed."""
        results = self._results
        waiting = next((one for one in results.candidates if one.status == "waiting"), None)
        if self._needs_baseline(waiting):
            return Step("baseline")
        if waiting:
            return Step("sweep", waiting)
        if self._reopen_unsettled():
            return self.next_step()
        ranking = Ranking.of(results)
        if ranking.lacks_data():
            return None
        if self._add_lookup_candidate():
            return self.next_step()
        if (winner := ranking.winner()) and winner[0].status == "swept":
            candidate, k = winner[0], winner[1].tokens
            if candidate.verified_tokens != k:
                return Step("confirm", candidate, k)
            candidate.status = "confirmed"  # It passed in an earlier resumption.
        if self._compares_starts() and ranking.comparison.baseline_starts() < 2:
            return Step("baseline")  # A second start shows how far two starts differ.
        return None

    def k0_may_be_baseline(self, candidate: Candidate) -> bool:
        """On a GPU it never is, because a drafter also changes scheduling and the CUDA graphs."""
        return (
            candidate.steered
            and candidate.deployment.engine == self._results.baseline.engine
            and releases.installed_platform() not in ("rocm", "cuda")
        )

    def is_worth_a_start(self, candidate: Candidate) -> bool:
        must = self._needs_a_round and not self.has_progressed
        return bool(self._sweep(candidate).next_round()) and (
            must or self._schedule.has_room_for_a_sweep()
        )

    def next_round(self, candidate: Candidate, began: float) -> list[K]:
        """The values of K that the sweep needs, as far as they fit its share of the budget.

        An engine that has been started gets at least one round.
        """
        sweep = self._sweep(candidate)
        values = sweep.next_round()
        affordable = int(min(len(values), self._schedule.passes_that_fit(began)))
        needed = sweep.round_for_an_interval() if affordable < len(values) else []
        if needed and (self._schedule.has_time_for(len(needed)) or not self.has_progressed):
            return needed
        least = sweep.least_of(values)
        if affordable < least and self._results.starts[-1].rounds:
            return []
        return values[: max(affordable, least)]

    def end_sweep(self, candidate: Candidate) -> None:
        sweep = self._sweep(candidate)
        candidate.omitted, candidate.was_cut = sweep.omitted(), bool(sweep.next_round())
        if len(candidate.omitted) == len(candidate.tokens) or sweep.lacks_baseline():
            candidate.status, candidate.reason = "skipped", "The budget had no room for it."
        else:
            candidate.status, candidate.reason = "swept", None

    def rounds_to_confirm(self, candidate: Candidate, k: K) -> tuple[int, int]:
        """How many rounds the winner's fresh start gets, and how many the baseline's after it.

        They are needed only if the winner's gain rests on a comparison of two starts.
        """
        comparison, settings = Comparison(self._results), self._results.settings
        if comparison.reference(Setting(candidate.name, "sweep", k)) == BASELINE_SETTING:
            return 0, 0
        earlier = comparison.resumptions(Setting(candidate.name, "confirm", k))
        done = sum(number in comparison.resumptions(BASELINE_SETTING) for number in earlier)
        return settings.repeats - done, settings.baseline_repeats

    def drop(self, candidate: Candidate, status: Status, reason: str) -> None:
        """The other candidates then get the values of K that were pruned against this one."""
        candidate.status, candidate.reason = status, reason
        for other in self._results.candidates:
            if other.status == "swept" and self._sweep(other).next_round():
                other.status = "waiting"

    def _sweep(self, candidate: Candidate) -> KSweep:
        return KSweep(self._results, candidate, self.resumption)

    def _needs_baseline(self, upcoming: Candidate | None) -> bool:
        """Each resumption measures the baseline, unless a candidate's K=0 stands in for it."""
        results = self._results
        resumptions = Comparison(results).resumptions(BASELINE_SETTING)
        if self.resumption in resumptions:
            return False
        if any(one.rounds for one in results.starts if one.resumption == self.resumption):
            return True
        # If the first candidate has failed, the baseline shows whether the target itself starts.
        has_failure = any(one.status == "failed" for one in results.candidates)
        if not resumptions and (has_failure or not upcoming):
            return True
        return upcoming is not None and not self.k0_may_be_baseline(upcoming)

    def _compares_starts(self) -> bool:
        competing = {one.name for one in self._results.candidates if one.competes}
        starts = (one for one in self._results.starts if one.candidate in competing)
        return any(one.rounds and not one.k0_is_baseline for one in starts)

    def _reopen_unsettled(self) -> bool:
        """Sweep a candidate again if it lacks a baseline, or if its gain is in doubt.

        Its first sweep cannot see that doubt if the baseline is measured only afterwards.
        """
        reopened, has_room = False, self._schedule.has_room_for_a_sweep()
        for candidate in (one for one in self._results.candidates if one.status == "swept"):
            sweep = self._sweep(candidate)
            if sweep.lacks_baseline() or (has_room and sweep.is_unsettled()):
                candidate.status, reopened = "waiting", True
            elif sweep.is_unsettled():
                candidate.was_cut = True
        return reopened

    def _add_lookup_candidate(self) -> bool:
        """Each try costs an engine start, so only the leader and the best model drafter get one.

        Where answers repeat their prompts, ngram leads, but a model drafter has the most to gain.
        """
        candidates, ranking = self._results.candidates, Ranking.of(self._results)
        ranked = sorted(ranking.best_per_candidate(), key=lambda pair: -pair[1].score)
        able = [candidate for candidate, _ in ranked if candidate.lookup_to_try]
        tried = {one.adds_lookup_to for one in candidates}
        for group in (able, [one for one in able if one.has_model]):
            if group and group[0].name not in tried:
                candidates.append(_with_lookup(group[0], ranking))
                return True
        return False


def _with_lookup(plain: Candidate, ranking: Ranking) -> Candidate:
    """It is tried at the best fixed K, and on `auto`."""
    fixed = (one.tokens for one in ranking.swept(plain) if one.tokens != "auto")
    values = [next(fixed, plain.tokens[0]), *(k for k in plain.tokens if k == "auto")]
    kind, options = plain.complexity
    return Candidate(
        name=f"{plain.name} + lookup",
        deployment=with_drafter(plain.deployment, **plain.lookup_to_try),
        tokens=values,
        # The lookup wins a tie only if the user asked for it.
        complexity=(kind, options - 1 if ranking.results.stated_lookup else options + 1),
        adds_lookup_to=plain.name,
    )
