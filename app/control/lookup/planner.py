"""Each step's depth and widths, where a lookup drafts beside the model.

`Steering` still chooses the model's K, and is shown each step as if the model alone had drafted.
This spares the passes that a lookup makes needless, and gives every draft the width that pays.
"""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..steering import Steering
from ..step import Departure, Load, Step, by_position
from .draft import Draft, common_start
from .prices import Prices, Work
from .rates import habit
from .tracks import Track, Tracks

# Learning takes time for each request, so in a larger batch they take turns.
_MAX_LEARNT = 16
# The drafter is spared only where a copy runs: else `Steering` would never get to try it. That is
# where the lookup should give a token a request, or has foreseen this share of the recent ones.
_COPYING = 0.5
# The depth that sparing is weighed against, if K is lower.
_MIN_RIVAL = 2
# With fewer tokens a request from the lookup, K is the best depth.
_OF_WEIGHT = 0.3
# One in so many steps is left to `Steering`, so that the further passes go on being graded.
_FULL_DEPTH_PERIOD = 24
# In a larger batch, it is rare that the lookup can draft for every request.
_MAX_TAKEOVERS = 4
# Padding costs too little on a GPU to be timed well, so a wider batch must be this much faster.
_WIDENING_MARGIN = 1.03


class Outcome(NamedTuple):
    name: str
    verified: int
    given: Sequence[int]


class Stop(NamedTuple):
    """For a drafter that can end its draft early."""

    # The chance that a token is accepted, by the drafter's probability for it in tenths.
    chances: Sequence[float]
    # Another pass pays while the draft so far has this chance, as a mean over the batch.
    least: float
    # By request and text: the length of match from which the lookup can draft in its place.
    takeovers: Mapping[str, Sequence[int]]


class Review(NamedTuple):
    # What `Steering` is to observe.
    step: Step
    departure: Departure
    # By request: the prediction's tokens that were verified, and those accepted.
    predicted: dict[str, tuple[int, int]]


class Runner(NamedTuple):
    # Whether the scheduler sees each draft before it is verified.
    shows_drafts: bool
    # Steps that are scheduled before the outcome of the first is known.
    lag: int = 1
    # Whether a step's output comes before its drafts are made.
    drafts_late: bool = False
    can_stop: bool = False


class Planner:
    def __init__(
        self, steering: Steering, widths: Sequence[int], with_fixed_k: bool, runner: Runner
    ) -> None:
        self._steering, self._with_fixed_k, self._runner = steering, with_fixed_k, runner
        self._width = widths[-1]
        self._widths = np.arange(self._width + 1) if runner.shows_drafts else np.array(widths)
        # Where the drafts are hidden, their depth is set a step before their width.
        depth_lag = runner.lag + (not runner.shows_drafts)
        self.tracks = Tracks(steering.ceiling, self._width, depth_lag, runner.lag)
        self._prices = Prices()
        self._failure: str | None = None
        self._errors = self._spared = self._limited = self._turn = 0
        # The depth of the last drafts, and whether the drafter could stop short of it.
        self._last = (0, False)
        self._in_flight: deque[tuple[tuple[int, bool], tuple[int, bool]]] = deque()
        self._passes, self._work = 0, Work(0, 0, 0)

    @property
    def active(self) -> bool:
        if self._failure or self._steering.has_failed:
            return False
        return self._steering.is_auto or (self._with_fixed_k and self._steering.tokens > 0)

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def fail(self, cause: str) -> bool:
        """Look up no more. False if that was so already."""
        first, self._failure = self._failure is None, self._failure or cause
        self._errors += 1
        return first

    def depth(self, load: Load, names: Sequence[str]) -> int | None:
        """A depth below K, where the lookup is expected to give what further passes would.

        The step drafts for the requests named. None leaves the choice to `Steering`.
        """
        if not (names and self.active and self._steering.is_auto):
            return None
        tracks, steering = self._tracks(names), self._steering
        if self._runner.can_stop and steering.tokens and len(names) <= _MAX_TAKEOVERS:
            return None  # The worker sees the step's tokens first, so it knows better.
        states = [track.states[-1] for track in tracks]
        width, alone = self._width_at(0, states)
        copying = alone >= 1 or sum(track.share for track in tracks) >= _COPYING * len(tracks)
        if not copying and (alone < _OF_WEIGHT or not steering.tokens):
            return None
        self._limited += 1
        if self._limited % _FULL_DEPTH_PERIOD == 0:
            return None
        usual = steering.tokens
        depths = [d for d in steering.choices if d <= max(usual, _MIN_RIVAL) and (d or copying)]
        guess = steering.survival() * (1 - self.tracks.alone.mean(states)[: steering.ceiling])
        tokens = alone + np.append(0, self.tracks.gains.mean(states, guess).cumsum())
        batch, backlog = len(names), load.backlog()

        def rate(depth: int) -> float:
            # What the model adds must be verified too.
            verified = min(max(depth, width + tokens[depth] - alone), self._width)
            work = Work(batch, round(batch * (1 + verified)), depth, backlog if depth else 0)
            return float(1 + tokens[depth]) / self._prices.seconds(work)

        best = max(depths, key=rate)
        self._spared += best == 0
        return best if best < max(usual, 1) else None

    def scheduled(self, depth: int, names: Sequence[str]) -> Stop | None:
        """The step's K is set. With a `Stop`, the drafter drafts by that instead."""
        stops = bool(depth) and self._runner.can_stop and self.active and self._steering.is_auto
        self._in_flight.append((self._last, (depth, stops)))
        self._last = (depth, stops)
        return self._stop(names) if stops else None

    def lengths(
        self, drafts: Mapping[str, Draft], tenths: Mapping[str, Sequence[int]]
    ) -> dict[str, int]:
        """How much of each draft to verify, where the scheduler sees them."""
        usual, tracks = self._steering.survival(of_drafts=True), self.tracks
        lengths, offers = {}, {}
        for name, draft in drafts.items():
            track = tracks.by_name[name]
            track.draft, track.tenths = draft, tenths.get(name, ())
            survival = tracks.survival(track, draft, usual)
            tracks.note(track, draft.found.length)
            # K was chosen with these in mind, unless the drafter has said how sure it is.
            lengths[name] = 0 if track.tenths else min(len(draft.model), len(survival))
            offers[name] = survival
        if not drafts:
            return lengths
        sure = len(drafts) + sum(offers[name][:n].sum() for name, n in lengths.items())
        ranked = -np.sort(-np.concatenate([offers[name][n:] for name, n in lengths.items()]))
        work = Work(len(drafts), len(drafts) + sum(lengths.values()), self._passes)
        seconds = self._prices.with_drafts(work, np.arange(len(ranked) + 1))
        gains = sure + np.concatenate([[0], ranked.cumsum()])
        # Time that this step does not take goes to later ones, which give at least the usual rate.
        rate = max((gains / seconds).max(), self._usual_rate(len(drafts)))
        if count := int(np.argmax(gains - rate * seconds)):
            for name, survival in offers.items():
                lengths[name] += int((survival[lengths[name] :] >= ranked[count - 1]).sum())
        return lengths

    def width(self, names: Sequence[str]) -> int:
        """For the whole batch, where the last drafts are still on the device."""
        depth = self._last[0]
        if not (self.active and names):
            return depth
        return self._width_at(depth, [track.states[-1] for track in self._tracks(names)])[0]

    def review(self, step: Step, outcomes: Sequence[Outcome], passes: int | None) -> Review:
        """A step has ended. `passes` are those of a drafter that could stop early."""
        (verified, stopped), (drafted, _) = self._in_flight.popleft()
        self._passes = drafted if passes is None else passes
        lengths, rights, predicted = self._grade(outcomes)
        self._spared += passes == 0
        positions = verified
        if stopped:  # Only its first token is drafted whatever the drafter thinks of it.
            positions = int(any(lengths))
            lengths, rights = [verified] * len(lengths), [min(1, right) for right in rights]
        plain = replace(step, verified=by_position(lengths), accepted=by_position(rights))
        late, tokens = self._runner.drafts_late, step.requests + sum(step.verified)
        timed = verified if late else self._passes
        self._work = Work(step.requests, tokens, timed, step.drafter_tokens, step.prompt_tokens)
        usual = self._work._replace(
            tokens=step.requests + sum(lengths), passes=verified if late else drafted
        )
        time = 1.0
        if usual != self._work:
            time = self._prices.seconds(self._work) / self._prices.seconds(usual)
        departure = Departure(time, sum(step.accepted), positions)
        return Review(plain, departure, predicted)

    def timed(self, seconds: float) -> None:
        """The step that was last reviewed took so long."""
        if seconds > 0:
            self._prices.observe(self._work, seconds)

    def report(self) -> dict[str, Any]:
        reason = "The lookup drafts wherever that is expected to pay."
        if self._failure:
            reason = f"The lookup failed with {self._failure}, and is off. The log has the cause."
        elif not self.active:
            reason = f"The lookup is off while K is fixed at {self._steering.tokens}."
        return {
            "active": self.active,
            "errors": self._errors,
            "reason": reason,
            "drafted": dict(self.tracks.tally.drafted),
            "accepted": dict(self.tracks.tally.accepted),
            "spared_steps": self._spared,
        }

    def _grade(
        self, outcomes: Sequence[Outcome]
    ) -> tuple[list[int], list[int], dict[str, tuple[int, int]]]:
        """The lengths of the model's own drafts, how much of each was right, and `predicted`."""
        tracks, lengths, rights, predicted = self.tracks, [], [], {}
        period = 1 + (len(outcomes) - 1) // _MAX_LEARNT
        self._turn += 1
        usual = None if self._runner.shows_drafts else self._steering.survival(of_drafts=True)
        for number, (name, verified, given) in enumerate(outcomes, self._turn):
            track = tracks.by_name.get(name)
            if track is None or (draft := track.draft) is None:
                tracks.tally.add("model", verified, len(given) - 1)
                lengths.append(verified)
                rights.append(len(given) - 1)
                continue
            learn, track.draft = number % period == 0, None
            if usual is not None and learn:
                tracks.survival(track, draft, usual)
            grade = tracks.grade(track, draft, verified, given, learn)
            if usual is not None:
                whole = common_start(draft.found.tokens, given) == len(given)
                tracks.note(track, draft.found.length + len(given) if whole else 0)
            lengths.append(grade.model_drafted)
            rights.append(grade.model_accepted)
            if grade.prediction_drafted:
                predicted[name] = (grade.prediction_drafted, grade.prediction_accepted)
        return lengths, rights, predicted

    def _tracks(self, names: Iterable[str]) -> list[Track]:
        return [self.tracks.by_name[name] for name in names]

    def _width_at(self, depth: int, states: Sequence[int]) -> tuple[int, float]:
        """The best width for the whole batch, and its accepted tokens for each request."""
        survival = self.tracks.alone.mean(states)
        if depth:
            either = np.maximum(survival[:depth], self._steering.survival()[:depth])
            survival = np.maximum(survival, self.tracks.joined.mean(states))
            survival[:depth] = either
        widths, batch = self._widths[self._widths >= depth], len(states)
        accepted = np.append(0, survival.cumsum())[widths]
        seconds = self._prices.with_drafts(Work(batch, batch, depth), batch * widths)
        rates = (1 + accepted) / seconds
        margin = 1 if self._runner.shows_drafts else _WIDENING_MARGIN
        best = int(np.argmax(rates * margin >= rates.max()))
        return int(widths[best]), float(accepted[best])

    def _plain_seconds(self, batch: int, depth: int) -> float:
        return self._prices.seconds(Work(batch, batch * (1 + depth), depth))

    def _usual_rate(self, batch: int) -> float:
        """Tokens a second of the model alone, at its K."""
        depth = self._steering.tokens
        tokens = 1 + float(self._steering.survival()[:depth].sum())
        return batch * tokens / self._plain_seconds(batch, depth)

    def _stop(self, names: Sequence[str]) -> Stop:
        batch, rates = max(1, len(names)), self.tracks.rates
        ceiling, first = self._steering.ceiling, self._steering.survival()[0]
        added = (self._plain_seconds(batch, ceiling) - self._plain_seconds(batch, 0)) / ceiling
        least = float(self._usual_rate(batch) * added / (batch * max(first, 0.1)))
        # A pass can only gain where the lookup would be wrong, and that token is verified anyway.
        one_pass = self._prices.seconds(Work(batch, batch, 2))
        one_pass -= self._prices.seconds(Work(batch, batch, 1))
        enough = 1 - least * one_pass / max(added, one_pass, 1e-9)
        takeovers = {
            name: rates.lengths_with(enough, habit(self.tracks.by_name[name].share))
            for name in (names if batch <= _MAX_TAKEOVERS else ())
        }
        return Stop(rates.confident.values, least, takeovers)
