"""Compare the candidate's answers with the reference's, and give a verdict."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import get_args

from ...workloads.answers import is_right
from ..client.counters import Counters
from . import sampled
from .cases import (
    ALONE,
    BATCHED,
    ON_AUTO,
    PREDICTED,
    PREDICTED_ON_AUTO,
    REPEATING,
    SAMPLED_PREDICTED,
    SAMPLED_REPEATING,
    SETTINGS,
    WITH_OPTIONS,
    Case,
    VerifyOptions,
    on_probes,
    on_workload,
)
from .collect import CaseResult, CaseResults, Completion
from .findings import LOOKUP_ERRORS, Accuracy, Check, LookedUp, Score, Verdict, Verification
from .greedy import both_support, difference

# The chance that any sampled test fails a correct server. It is divided among the tests: two for
# each setting, a third for the temperature, and two more where there is a lookup.
FALSE_ALARM_RATE = 0.001
_TESTS, _LOOKUP_TESTS = 2 * len(SETTINGS) + 1, 2
# A sampled case counts only if this share of its decode steps had a draft.
_DRAFTED_SHARE = 0.25

_NO_COUNTERS = (
    "The server's /metrics does not show whether it drafted. If it does, pass --assume-drafting."
)
_NO_DRAFTS = "Too little was drafted and accepted to tell. Check the drafter, and pin K above 0."


@dataclass(frozen=True)
class Comparator:
    cases: Mapping[str, Case]
    candidate: CaseResults
    reference: CaseResults
    options: VerifyOptions

    def verification(self) -> Verification:
        """Make a check of each case that the candidate was sent."""
        sent = self.candidate
        checks = [self._greedy(name) for name in (ALONE, BATCHED) if name in sent]
        if ON_AUTO in sent:
            checks.append(self._greedy(ON_AUTO, BATCHED))
        checks += [self._sampled(setting) for setting in SETTINGS if on_probes(setting) in sent]
        if WITH_OPTIONS in sent:
            checks.append(self._greedy(WITH_OPTIONS))
        if self._has_lookup:
            checks += self._lookup_checks()
        return Verification(
            verdict=min((check.verdict for check in checks), key=get_args(Verdict).index),
            tie_margin=self.options.tie_margin,
            false_alarm_rate=FALSE_ALARM_RATE,
            checks=checks,
            accuracy=self._accuracy(),
            looked_up=_looked_up(_total(*sent.values())) if self._has_lookup else None,
        )

    @property
    def _has_lookup(self) -> bool:
        return REPEATING in self.candidate

    def _lookup_checks(self) -> Iterator[Check]:
        yield _needing("lookup", self._greedy(REPEATING))
        # A weak model may never copy when it samples. The sampler treats both sources alike, so
        # the sampled case with predictions covers it.
        yield _needing("lookup", self._sampled_lookup(SAMPLED_REPEATING), otherwise="passes")
        yield _needing("prediction", self._greedy(PREDICTED))
        yield _needing("prediction", self._sampled_lookup(SAMPLED_PREDICTED))
        if PREDICTED_ON_AUTO in self.candidate:
            yield self._greedy(PREDICTED_ON_AUTO, PREDICTED)
        if errors := max(one.lookup_errors for one in self.candidate.values()):
            message = (
                f"An error turned the lookup off ({errors:.0f} counted). The engine's log names "
                "it. Serve with --spec-lookup off until it is fixed."
            )
            yield _check(LOOKUP_ERRORS, "fails", message)

    def _expected(self, name: str) -> CaseResult:
        """The reference is sent no predictions, so it answers such a case under another name."""
        case = self.cases[name]
        original = self.cases[case.predicts or name]
        result = self.reference[original.name]
        if result.failure or case.prompts == original.prompts:
            return result
        places = [prompt.where for prompt in original.prompts]
        return CaseResult([result.answers[places.index(prompt.where)] for prompt in case.prompts])

    def _greedy(self, name: str, case: str | None = None) -> Check:
        """`case` is given if the candidate answered it a second time, under `name`."""
        candidate, reference = self.candidate[name], self._expected(case or name)
        if unanswered := _unanswered(name, candidate, reference):
            return unanswered
        prompts = self.cases[case or name].prompts
        rows = list(zip(candidate.answers, reference.answers, prompts, strict=True))
        # An option that a server does not support says nothing about drafts, so it is only named.
        unsupported = {row[2].where for row in rows if not both_support(*row)}
        rows = [row for row in rows if row[2].where not in unsupported]
        differences = list(filter(None, (difference(*row, self.options) for row in rows)))
        ties = sum(one.near_tie for one in differences)
        unknown = sum(one.margin is None for one in differences)

        verdict: Verdict = "passes"
        message = f"{len(rows) - len(differences)} of {len(rows)} are the same."
        if ties:
            message += f" At a near tie: {ties}."
        if clear := len(differences) - ties - unknown:
            verdict, message = "fails", f"{message} At a clear margin: {clear}."
        elif unknown:
            cause = "Without logprobs from both servers, the rest cannot be told from rounding."
            verdict, message = "inconclusive", f"{message} {cause}"
        elif name in (ALONE, BATCHED) and (reason := self._why_inconclusive(candidate, 0)):
            verdict, message = "inconclusive", f"{message} {reason}"
        if unsupported:
            names = ", ".join(sorted(unsupported))
            message += f" Not covered, because a server does not support them: {names}."
        check = _check(name, verdict, message, candidate)
        check.differences = sorted(differences, key=lambda one: (one.near_tie, -(one.margin or 0)))
        return check

    def _sampled(self, setting: str) -> Check:
        name, cases = f"sampled, {setting}", (on_probes(setting), on_workload(setting))
        candidate = [self.candidate[case] for case in cases]
        unanswered = [
            _unanswered(name, self.candidate[case], self.reference[case]) for case in cases
        ]
        if failed := next((one for one in unanswered if one and one.verdict == "fails"), None):
            return failed
        tested = list(self._p_values(setting))
        if not tested:
            silent = _check(name, "inconclusive", "The samples never vary.", *candidate)
            return next(filter(None, unanswered), silent)
        check = self._by_p_value(name, min(p_value for _, p_value in tested), *candidate)
        first, *others = (self._why_inconclusive(result, _DRAFTED_SHARE) for result, _ in tested)
        if check.verdict == "passes" and first and all(others):
            check.verdict, check.message = "inconclusive", first
        return check

    def _p_values(self, setting: str) -> Iterator[tuple[CaseResult, float]]:
        """Yield each test's p-value, with the candidate's result that it is based on."""
        for case, observe in (
            (on_probes(setting), sampled.second_token),
            (on_workload(setting), sampled.later_tokens),
        ):
            servers = [self.candidate[case].answers, self.reference[case].answers]
            if not all(servers):
                continue
            ranked = all(any(answer.tokens for answer in server) for server in servers)
            if not ranked:  # Without logprobs, only the texts can be compared.
                servers = [[Completion(one.text, None) for one in server] for server in servers]
            tests = [sampled.same_ranks] if ranked else []
            if case == on_probes("temperature") or not ranked:
                tests.append(sampled.same_outcomes)
            observed = [sampled.observations(observe, self.cases[case], one) for one in servers]
            for test in tests:
                if (p_value := test(*observed)) is not None:
                    yield self.candidate[case], p_value

    def _sampled_lookup(self, name: str) -> Check:
        candidate, reference = self.candidate[name], self._expected(name)
        if unanswered := _unanswered(name, candidate, reference):
            return unanswered
        observed = [
            sampled.observations(sampled.later_tokens, self.cases[name], server.answers)
            for server in (candidate, reference)
        ]
        if not all(observed):
            message = "It needs logprobs from both servers, and answers of two tokens or more."
            return _check(name, "inconclusive", message, candidate)
        # Where a copy is all but certain, it is correct that the samples never vary.
        return self._by_p_value(name, sampled.same_ranks(*observed) or 1, candidate)

    def _by_p_value(self, name: str, p_value: float, *candidate: CaseResult) -> Check:
        differs = p_value <= FALSE_ALARM_RATE / (_TESTS + _LOOKUP_TESTS * self._has_lookup)
        finding = "The distribution differs" if differs else "No difference was found"
        message = f"{finding} (p = {p_value:.2g})."
        check = _check(name, "fails" if differs else "passes", message, *candidate)
        check.p_value = p_value
        return check

    def _why_inconclusive(self, result: CaseResult, drafted_share: float) -> str | None:
        if self.options.assume_drafting:
            return None
        if (counters := result.counters) is None:
            return _NO_COUNTERS
        drafted = counters.accepted > 0 and counters.drafts >= drafted_share * counters.decode_steps
        return None if drafted else _NO_DRAFTS

    def _accuracy(self) -> Accuracy | None:
        prompts = enumerate(self.cases[BATCHED].prompts)
        # The prompts of a small workload are cycled, and each must count only once.
        asked = {one.where: (number, one.answer) for number, one in prompts if one.answer}.values()
        servers = self.candidate[BATCHED].answers, self.reference[BATCHED].answers
        if not asked or not all(servers):
            return None
        candidate, reference = (
            Score(
                right=sum(is_right(server[number].text, answer) for number, answer in asked),
                cut_short=sum(server[number].cut_short for number, _ in asked),
            )
            for server in servers
        )
        return Accuracy(questions=len(asked), deployment=candidate, reference=reference)


def _unanswered(name: str, candidate: CaseResult, reference: CaseResult) -> Check | None:
    if reference.failure:
        return _check(name, "inconclusive", f"The reference did not answer: {reference.failure}.")
    if candidate.failure:
        message = f"Only the reference answered: {candidate.failure}."
        return _check(name, "inconclusive" if candidate.failure.busy else "fails", message)
    return None


def _check(name: str, verdict: Verdict, message: str, *candidate: CaseResult) -> Check:
    check = Check(name=name, verdict=verdict, message=message)
    if any(one.counters for one in candidate):
        total = _total(*candidate)
        check.verified_tokens, check.accepted_tokens = total.verified, total.accepted
        if total.lookup_verified or total.prediction_verified:
            check.looked_up = _looked_up(total)
    return check


def _needing(source: str, check: Check, otherwise: Verdict = "inconclusive") -> Check:
    """Equal answers say nothing about a source that drafted none of their tokens."""
    if check.verdict == "passes" and not getattr(check.looked_up, f"{source}_verified", 0):
        check.verdict = otherwise
        check.message += f" No {source} token was verified, so those drafts are not covered here."
    return check


def _total(*results: CaseResult) -> Counters:
    return sum((one.counters for one in results if one.counters), Counters())


def _looked_up(counters: Counters) -> LookedUp:
    return LookedUp.model_validate(vars(counters))
