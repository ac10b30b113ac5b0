"""Compare the two records, and give a verdict."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ..client.counters import Counters
from ..workloads.answers import is_right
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
    Options,
    Trial,
    on_probes,
    on_workload,
)
from .collect import Answer, Record, Recording
from .findings import (
    LOOKUP_ERRORS,
    Accuracy,
    Check,
    LookedUp,
    Score,
    Verdict,
    Verification,
)
from .greedy import difference

# For all the sampled tests together: two for each setting, a third for the temperature, and two
# where there is a lookup.
FALSE_ALARM_RATE = 0.001
_TESTS, _LOOKUP_TESTS = 2 * len(SETTINGS) + 1, 2
# A sampled trial counts if this share of its decode steps had a draft.
_DRAFTED_SHARE = 0.25

_NO_COUNTERS = (
    "The server's /metrics does not show whether it drafted. If it does, pass --assume-drafting."
)
_NO_DRAFTS = "Too little was drafted and accepted to tell. Check the drafter, and pin K above 0."


@dataclass(frozen=True)
class Judge:
    trials: Mapping[str, Trial]
    ours: Record
    theirs: Record
    options: Options

    def verification(self) -> Verification:
        checks = [
            self._greedy(ALONE, ALONE),
            self._greedy(BATCHED, BATCHED),
            *([self._greedy(ON_AUTO, BATCHED)] if ON_AUTO in self.ours else []),
            *map(self._sampled, SETTINGS),
        ]
        return self._summed(checks + (self._of_lookup() if self.options.lookup else []))

    def of_auto(self) -> Verification:
        """The greedy trials alone. `auto` may rightly draft nothing in one, but not in both."""
        lenient = replace(self, options=replace(self.options, assume_drafting=True, lookup=False))
        checks = [lenient._greedy(ALONE, ALONE), lenient._greedy(BATCHED, BATCHED)]
        if not any(check.accepted_tokens for check in checks):
            checks.append(_check("drafts", "inconclusive", "No draft token was accepted.", []))
        return lenient._summed(checks)

    def of_lookup(self) -> Verification:
        """The lookup's trials alone."""
        return self._summed(self._of_lookup())

    def _summed(self, checks: list[Check]) -> Verification:
        looked_up = _looked_up(_total(list(self.ours.values()))) if self.options.lookup else None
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
        if PREDICTED_ON_AUTO in self.ours:
            checks.append(self._greedy(PREDICTED_ON_AUTO, PREDICTED))
        if errors := max(one.lookup_errors for one in self.ours.values()):
            message = (
                f"An error turned the lookup off ({errors:.0f} counted). The engine's log names "
                "it. Serve with --spec-lookup off until it is mended."
            )
            checks.append(_check(LOOKUP_ERRORS, "fails", message, []))
        return checks

    def _reference(self, name: str) -> Recording:
        trial = self.trials[name]
        if trial.predicts is None:
            return self.theirs[name]
        whole = self.theirs[trial.predicts]
        if whole.failure or trial.prompts == self.trials[trial.predicts].prompts:
            return whole
        places = [prompt.where for prompt in self.trials[trial.predicts].prompts]
        return Recording([whole.answers[places.index(prompt.where)] for prompt in trial.prompts])

    def _sampled_lookup(self, name: str) -> Check:
        ours, theirs = self.ours[name], self._reference(name)
        if unanswered := _unanswered(name, ours, theirs):
            return unanswered
        places = [prompt.where for prompt in self.trials[name].prompts]
        a, b = (
            list(filter(None, map(sampled.later_tokens, places, side.answers)))
            for side in (ours, theirs)
        )
        if not (a and b):
            message = "It needs logprobs from both servers, and answers of two tokens or more."
            return _check(name, "inconclusive", message, [ours])
        # Where a copy is all but certain, samples that never vary are what both sides should give.
        p_value = sampled.same_depth(a, b) or 1
        if p_value <= self._threshold:
            check = _check(name, "fails", f"The distribution differs (p = {p_value:.2g}).", [ours])
        else:
            check = _check(name, "passes", f"No difference was found (p = {p_value:.2g}).", [ours])
        check.p_value = p_value
        return check

    def _greedy(self, name: str, trial: str) -> Check:
        ours, theirs = self.ours[name], self._reference(trial)
        if unanswered := _unanswered(name, ours, theirs):
            return unanswered
        pairs = zip(ours.answers, theirs.answers, self.trials[trial].prompts, strict=True)
        differences = list(filter(None, (difference(*pair, self.options) for pair in pairs)))
        ties = sum(one.near_tie for one in differences)
        unknown = sum(one.margin is None for one in differences)
        clear = len(differences) - ties - unknown
        facts = [f"{len(ours.answers) - len(differences)} of {len(ours.answers)} are the same."]
        facts += [f"At a near tie: {ties}."] * bool(ties)
        verdict: Verdict = "passes"
        if clear:
            verdict, facts = "fails", [*facts, f"At a clear margin: {clear}."]
        elif unknown:
            cause = "Without logprobs from both servers, the rest cannot be told from rounding."
            verdict, facts = "inconclusive", [*facts, cause]
        elif name in (ALONE, BATCHED) and (doubt := self._doubt(ours.counters, 0)):
            verdict, facts = "inconclusive", [*facts, doubt]
        check = _check(name, verdict, " ".join(facts), [ours])
        check.differences = sorted(differences, key=lambda one: (one.near_tie, -(one.margin or 0)))
        return check

    def _sampled(self, setting: str) -> Check:
        name, trials = f"sampled, {setting}", (on_probes(setting), on_workload(setting))
        ours = [self.ours[trial] for trial in trials]
        unanswered = [_unanswered(name, self.ours[trial], self.theirs[trial]) for trial in trials]
        if failed := next((one for one in unanswered if one and one.verdict == "fails"), None):
            return failed
        tested = list(self._tests(setting))
        if not tested:
            message = "The samples do not vary, so they show nothing."
            return next(filter(None, unanswered), _check(name, "inconclusive", message, ours))
        least = min(p_value for _, p_value in tested)
        doubts = [self._doubt(self.ours[trial].counters, _DRAFTED_SHARE) for trial, _ in tested]
        if least <= self._threshold:
            check = _check(name, "fails", f"The distribution differs (p = {least:.2g}).", ours)
        elif doubts[0] and all(doubts):
            check = _check(name, "inconclusive", doubts[0], ours)
        else:
            check = _check(name, "passes", f"No difference was found (p = {least:.2g}).", ours)
        check.p_value = least
        return check

    def _tests(self, setting: str) -> Iterator[tuple[str, float]]:
        """Each p-value, with its trial."""
        for trial, observe in (
            (on_probes(setting), sampled.second_token),
            (on_workload(setting), sampled.later_tokens),
        ):
            sides = [side[trial].answers for side in (self.ours, self.theirs)]
            if not all(sides):
                continue
            ranked = all(any(answer.tokens for answer in side) for side in sides)
            if not ranked:  # Then only the texts can be compared.
                sides = [[Answer(a.text, None) for a in side] for side in sides]
            places = [prompt.where for prompt in self.trials[trial].prompts]
            ours, theirs = (list(filter(None, map(observe, places, side))) for side in sides)
            tests = [sampled.same_depth] if ranked else []
            if trial == on_probes("temperature") or not ranked:
                tests.append(sampled.same_outcomes)
            yield from ((trial, p) for test in tests if (p := test(ours, theirs)) is not None)

    def _doubt(self, counters: Counters | None, share: float) -> str | None:
        if self.options.assume_drafting:
            return None
        if counters is None:
            return _NO_COUNTERS
        drafted = counters.accepted > 0 and counters.drafts >= share * counters.decode_steps
        return None if drafted else _NO_DRAFTS

    def _accuracy(self) -> Accuracy | None:
        prompts = self.trials[BATCHED].prompts
        # By place, because the prompts of a small workload come round again.
        asked = {p.where: (number, p.answer) for number, p in enumerate(prompts) if p.answer}
        sides = [side[BATCHED].answers for side in (self.ours, self.theirs)]
        if not asked or not all(sides):
            return None
        ours, theirs = (
            Score(
                right=sum(is_right(side[number].text, answer) for number, answer in asked.values()),
                cut_short=sum(side[number].cut_short for number, _ in asked.values()),
            )
            for side in sides
        )
        return Accuracy(questions=len(asked), deployment=ours, reference=theirs)


def _unanswered(name: str, ours: Recording, theirs: Recording) -> Check | None:
    if theirs.failure:
        return _check(name, "inconclusive", f"The reference did not answer: {theirs.failure}.", [])
    if ours.failure:
        message = f"Only the reference answered: {ours.failure}."
        return _check(name, "inconclusive" if ours.failure.busy else "fails", message, [])
    return None


def _check(name: str, verdict: Verdict, message: str, ours: Sequence[Recording]) -> Check:
    check = Check(name=name, verdict=verdict, message=message)
    if any(one.counters for one in ours):
        total = _total(ours)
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


def _total(recordings: Sequence[Recording]) -> Counters:
    return sum((one.counters for one in recordings if one.counters), Counters())


def _looked_up(counters: Counters) -> LookedUp:
    return LookedUp.model_validate(vars(counters))
