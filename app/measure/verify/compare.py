"""Compare the candidate's answers with the reference's, and give a verdict."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ...workloads import Prompt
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
from .collect import REFUSED, CaseResult, CaseResults, Completion
from .findings import LOOKUP_ERRORS, Accuracy, Check, LookedUp, Score, Verdict, Verification
from .greedy import difference

# For all the sampled tests together: two for each setting, a third for the temperature, and two
# where there is a lookup.
FALSE_ALARM_RATE = 0.001
_TESTS, _LOOKUP_TESTS = 2 * len(SETTINGS) + 1, 2
# A sampled case counts if this share of its decode steps had a draft.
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
        checks = [
            self._greedy(ALONE, ALONE),
            self._greedy(BATCHED, BATCHED),
            *([self._greedy(ON_AUTO, BATCHED)] if ON_AUTO in self.candidate else []),
            *map(self._sampled, SETTINGS),
            self._with_options(),
        ]
        return self._summed(checks + (self._of_lookup() if self.options.lookup else []))

    def of_auto(self) -> Verification:
        """The greedy cases only. `auto` may rightly draft nothing in one, but not in both."""
        lenient = replace(self, options=replace(self.options, assume_drafting=True, lookup=False))
        checks = [lenient._greedy(ALONE, ALONE), lenient._greedy(BATCHED, BATCHED)]
        if not any(check.accepted_tokens for check in checks):
            checks.append(_check("drafts", "inconclusive", "No draft token was accepted.", []))
        return lenient._summed(checks)

    def of_lookup(self) -> Verification:
        """The lookup's cases only."""
        return self._summed(self._of_lookup())

    def _summed(self, checks: list[Check]) -> Verification:
        looked_up = (
            _looked_up(_total(list(self.candidate.values()))) if self.options.lookup else None
        )
        worst_first: Sequence[Verdict] = ("fails", "inconclusive", "passes")
        return Verification(
            verdict=min((check.verdict for check in checks), key=worst_first.index),
            tie_margin=self.options.tie_margin,
            false_alarm_rate=FALSE_ALARM_RATE,
            checks=checks,
            accuracy=self._accuracy(),
            looked_up=looked_up,
        )

    @property
    def _threshold(self) -> float:
        return FALSE_ALARM_RATE / (_TESTS + _LOOKUP_TESTS * self.options.lookup)

    def _of_lookup(self) -> list[Check]:
        checks = [
            _needing("lookup", self._greedy(REPEATING, REPEATING)),
            # A weak model may never copy when it samples. The sampler treats both sources alike.
            _needing("lookup", self._sampled_lookup(SAMPLED_REPEATING), otherwise="passes"),
            _needing("prediction", self._greedy(PREDICTED, PREDICTED)),
            _needing("prediction", self._sampled_lookup(SAMPLED_PREDICTED)),
        ]
        if PREDICTED_ON_AUTO in self.candidate:
            checks.append(self._greedy(PREDICTED_ON_AUTO, PREDICTED))
        if errors := max(one.lookup_errors for one in self.candidate.values()):
            message = (
                f"An error turned the lookup off ({errors:.0f} counted). The engine's log names "
                "it. Serve with --spec-lookup off until it is mended."
            )
            checks.append(_check(LOOKUP_ERRORS, "fails", message, []))
        return checks

    def _reference(self, name: str) -> CaseResult:
        case = self.cases[name]
        if case.predicts is None:
            return self.reference[name]
        whole = self.reference[case.predicts]
        if whole.failure or case.prompts == self.cases[case.predicts].prompts:
            return whole
        places = [prompt.where for prompt in self.cases[case.predicts].prompts]
        return CaseResult([whole.answers[places.index(prompt.where)] for prompt in case.prompts])

    def _sampled_lookup(self, name: str) -> Check:
        candidate, reference = self.candidate[name], self._reference(name)
        if unanswered := _unanswered(name, candidate, reference):
            return unanswered
        places = [prompt.where for prompt in self.cases[name].prompts]
        a, b = (
            list(filter(None, map(sampled.later_tokens, places, server.answers)))
            for server in (candidate, reference)
        )
        if not (a and b):
            message = "It needs logprobs from both servers, and answers of two tokens or more."
            return _check(name, "inconclusive", message, [candidate])
        # Where a copy is all but certain, it is right that the samples never vary.
        p_value = sampled.same_depth(a, b) or 1
        return self._by_p_value(name, p_value, [candidate])

    def _greedy(self, name: str, case: str) -> Check:
        candidate, reference = self.candidate[name], self._reference(case)
        return self._same_answers(name, candidate, reference, self.cases[case].prompts)

    def _with_options(self) -> Check:
        """An option that a server does not take says nothing of drafts, so it is only named."""
        candidate, reference = self.candidate[WITH_OPTIONS], self.reference[WITH_OPTIONS]
        if unanswered := _unanswered(WITH_OPTIONS, candidate, reference):
            return unanswered
        prompts = self.cases[WITH_OPTIONS].prompts
        rows = list(zip(prompts, candidate.answers, reference.answers, strict=True))
        left_out = {row[0].where for row in rows if not _both_take(*row)}
        kept = [row for row in rows if row[0].where not in left_out]
        check = self._same_answers(
            WITH_OPTIONS,
            replace(candidate, answers=[ours for _, ours, _ in kept]),
            replace(reference, answers=[theirs for _, _, theirs in kept]),
            [prompt for prompt, _, _ in kept],
        )
        if left_out:
            names = ", ".join(sorted(left_out))
            check.message += f" Not covered, because a server does not take them: {names}."
        return check

    def _same_answers(
        self, name: str, candidate: CaseResult, reference: CaseResult, prompts: Sequence[Prompt]
    ) -> Check:
        if unanswered := _unanswered(name, candidate, reference):
            return unanswered
        pairs = zip(candidate.answers, reference.answers, prompts, strict=True)
        differences = list(filter(None, (difference(*pair, self.options) for pair in pairs)))
        ties = sum(one.near_tie for one in differences)
        unknown = sum(one.margin is None for one in differences)
        clear = len(differences) - ties - unknown
        facts = [
            f"{len(candidate.answers) - len(differences)} of {len(candidate.answers)} are the same."
        ]
        facts += [f"At a near tie: {ties}."] * bool(ties)
        verdict: Verdict = "passes"
        if clear:
            verdict, facts = "fails", [*facts, f"At a clear margin: {clear}."]
        elif unknown:
            cause = "Without logprobs from both servers, the rest cannot be told from rounding."
            verdict, facts = "inconclusive", [*facts, cause]
        elif name in (ALONE, BATCHED) and (reason := self._why_inconclusive(candidate.counters, 0)):
            verdict, facts = "inconclusive", [*facts, reason]
        check = _check(name, verdict, " ".join(facts), [candidate])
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
        tested = list(self._tests(setting))
        if not tested:
            message = "The samples do not vary, so they show nothing."
            return next(filter(None, unanswered), _check(name, "inconclusive", message, candidate))
        min_p_value = min(p_value for _, p_value in tested)
        reasons = [
            self._why_inconclusive(self.candidate[case].counters, _DRAFTED_SHARE)
            for case, _ in tested
        ]
        check = self._by_p_value(name, min_p_value, candidate)
        if check.verdict == "passes" and reasons[0] and all(reasons):
            check.verdict, check.message = "inconclusive", reasons[0]
        return check

    def _by_p_value(self, name: str, p_value: float, candidate: Sequence[CaseResult]) -> Check:
        if p_value <= self._threshold:
            verdict: Verdict = "fails"
            message = "The distribution differs"
        else:
            verdict, message = "passes", "No difference was found"
        check = _check(name, verdict, f"{message} (p = {p_value:.2g}).", candidate)
        check.p_value = p_value
        return check

    def _tests(self, setting: str) -> Iterator[tuple[str, float]]:
        """Each p-value, with its case."""
        for case, observe in (
            (on_probes(setting), sampled.second_token),
            (on_workload(setting), sampled.later_tokens),
        ):
            servers = [server[case].answers for server in (self.candidate, self.reference)]
            if not all(servers):
                continue
            ranked = all(any(answer.tokens for answer in server) for server in servers)
            if not ranked:  # Then only the texts can be compared.
                servers = [[Completion(a.text, None) for a in server] for server in servers]
            places = [prompt.where for prompt in self.cases[case].prompts]
            candidate, reference = (
                list(filter(None, map(observe, places, server))) for server in servers
            )
            tests = [sampled.same_depth] if ranked else []
            if case == on_probes("temperature") or not ranked:
                tests.append(sampled.same_outcomes)
            yield from (
                (case, p) for test in tests if (p := test(candidate, reference)) is not None
            )

    def _why_inconclusive(self, counters: Counters | None, share: float) -> str | None:
        if self.options.assume_drafting:
            return None
        if counters is None:
            return _NO_COUNTERS
        drafted = counters.accepted > 0 and counters.drafts >= share * counters.decode_steps
        return None if drafted else _NO_DRAFTS

    def _accuracy(self) -> Accuracy | None:
        prompts = self.cases[BATCHED].prompts
        # By place, because the prompts of a small workload are cycled.
        asked = {p.where: (number, p.answer) for number, p in enumerate(prompts) if p.answer}
        servers = [server[BATCHED].answers for server in (self.candidate, self.reference)]
        if not asked or not all(servers):
            return None
        candidate, reference = (
            Score(
                right=sum(
                    is_right(server[number].text, answer) for number, answer in asked.values()
                ),
                cut_short=sum(server[number].cut_short for number, _ in asked.values()),
            )
            for server in servers
        )
        return Accuracy(questions=len(asked), deployment=candidate, reference=reference)


def _unanswered(name: str, candidate: CaseResult, reference: CaseResult) -> Check | None:
    if reference.failure:
        return _check(
            name, "inconclusive", f"The reference did not answer: {reference.failure}.", []
        )
    if candidate.failure:
        message = f"Only the reference answered: {candidate.failure}."
        return _check(name, "inconclusive" if candidate.failure.busy else "fails", message, [])
    return None


def _check(name: str, verdict: Verdict, message: str, candidate: Sequence[CaseResult]) -> Check:
    check = Check(name=name, verdict=verdict, message=message)
    if any(one.counters for one in candidate):
        total = _total(candidate)
        check.verified_tokens, check.accepted_tokens = total.verified, total.accepted
        if total.lookup_verified or total.prediction_verified:
            check.looked_up = _looked_up(total)
    return check


def _needing(source: str, check: Check, otherwise: Verdict = "inconclusive") -> Check:
    """Equal answers say nothing of a source that drafted none of them."""
    if check.verdict == "passes" and not getattr(check.looked_up, f"{source}_verified", 0):
        check.verdict = otherwise
        check.message += f" No {source} token was verified, so those drafts are not covered here."
    return check


def _both_take(prompt: Prompt, candidate: Completion, reference: Completion) -> bool:
    if candidate is REFUSED or reference is REFUSED:
        return False
    if "min_p" not in prompt.extra:
        return True
    # A server that ignores min_p samples freely, and then no two answers are alike.
    tokens = reference.tokens or ()
    return bool(tokens) and all(one.logprob >= one.top[0][1] for one in tokens)


def _total(results: Sequence[CaseResult]) -> Counters:
    return sum((one.counters for one in results if one.counters), Counters())


def _looked_up(counters: Counters) -> LookedUp:
    return LookedUp.model_validate(vars(counters))
