"""Known answers go through the real lookup and the real policy, at costs that are made up."""

import math
import random
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from app.control import Steering, Step, choices_up_to
from app.control.lookup.draft import Draft, common_start
from app.control.lookup.planner import Outcome, Planner, Runner
from app.control.lookup.searches import Limits, Searches
from app.control.step import by_position

# A step's time, from the tokens of draft that it verifies and the drafter's passes.
Cost = Callable[[int, int], float]
V1, V2_ASYNC = Runner(shows_drafts=True), Runner(shows_drafts=False, lag=2, drafts_late=True)
_VOCABULARY = 1 << 30


def gpu_like(width: int, passes: int) -> float:
    return 1 + 0.005 * width + 0.08 * passes


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    answer: Sequence[int]
    # For each token of the answer, what the model drafts there if all before it is right.
    guesses: Sequence[int]
    prediction: Sequence[int] = ()
    scope: int = 0


@dataclass
class Totals:
    tokens: int = 0
    steps: int = 0
    passes: int = 0
    verified: int = 0
    seconds: float = 0

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


@dataclass(frozen=True)
class _Load:
    batch: int

    def backlog(self) -> int:
        return 0

    def tokens_left(self) -> float:
        return math.inf

    def audition_backlog(self) -> int | None:
        return None


@dataclass
class _Running:
    request: Request
    context: list[int]
    draft: Draft | None = None
    length: int = 0


class Simulator:
    """It calls the planner in the order that the scheduler does on that runner."""

    def __init__(
        self,
        runner: Runner,
        cost: Cost,
        widths: Sequence[int] = (15,),
        depth: int = 6,
        noise: float = 0.05,
        seed: int = 0,
    ) -> None:
        choices = choices_up_to(depth)
        self.steering = Steering(choices, min(3, depth))
        self.planner = Planner(self.steering, sorted({*choices, *widths}), True, runner)
        self._searches = Searches(max(depth, *widths), _VOCABULARY, shared=True)
        self._runner, self._cost, self._noise = runner, cost, noise
        self._random, self._now, self._count = random.Random(seed), 0.0, 0
        self._depth = 0
        self._in_flight: deque[tuple[Step, list[Outcome], dict[str, Draft | None], float]] = deque()

    def serve(self, waves: Sequence[Sequence[Request]]) -> Totals:
        """A prefill takes no time, and its token is not counted."""
        totals = Totals()
        for wave in waves:
            running = dict(map(self._start, wave))
            names = list(running)
            self._step(running, Totals(), prefill=True)
            while running:
                self._step(running, totals)
            while self._in_flight:
                self._observe()
            for name in names:
                del self.planner.tracks.by_name[name]
        return totals

    def _start(self, request: Request) -> tuple[str, _Running]:
        self._count += 1
        name = str(self._count)
        self.planner.tracks.add(name, bool(request.prediction))
        self._searches.start(name, request.prompt, request.prediction, request.scope)
        return name, _Running(request, list(request.prompt))

    def _step(self, running: dict[str, _Running], totals: Totals, prefill: bool = False) -> None:
        planner, names, load = self.planner, list(running), _Load(len(running))
        if not (self._runner.shows_drafts or prefill):
            width = planner.width(names)
            for one in running.values():
                one.length = width
        last, needed = self._depth, planner.depth(load, names)
        self._depth = self.steering.choose(load, self._now, needed).tokens
        planner.scheduled(self._depth, names)

        drafts = {name: one.draft for name, one in running.items()}
        outcomes = [self._verify(name, running) for name in names]
        verified = by_position(outcome.verified for outcome in outcomes)
        accepted = by_position(len(outcome.given) - 1 for outcome in outcomes)
        passes = last if self._runner.drafts_late else self._depth
        seconds = self._cost(sum(verified) + len(names) - 1, passes)
        totals.tokens += len(names) + sum(accepted)
        totals.steps, totals.seconds = totals.steps + 1, totals.seconds + seconds
        totals.passes, totals.verified = totals.passes + passes, totals.verified + sum(verified)
        if prefill:
            self._in_flight.append((Step(0, prompt_tokens=len(names)), [], {}, seconds))
        else:
            self._in_flight.append(
                (Step(len(names), verified, accepted), outcomes, drafts, seconds)
            )
        while len(self._in_flight) >= self._runner.lag:
            self._observe()
        self._draft(running)

    def _verify(self, name: str, running: dict[str, _Running]) -> Outcome:
        one = running[name]
        done = len(one.context) - len(one.request.prompt)
        rest = one.request.answer[done:]
        accepted = common_start(one.draft.tokens[: one.length], rest) if one.draft else 0
        given = rest[: accepted + 1]
        one.context += given
        if len(given) == len(rest):
            self._searches.finish(name, one.request.answer, one.request.scope)
            del running[name]
        return Outcome(name, one.length, given)

    def _draft(self, running: dict[str, _Running]) -> None:
        drafts, overrules = {}, self.planner.tracks.rates.overrules
        for name, one in running.items():
            done = len(one.context) - len(one.request.prompt)
            model = [*one.request.guesses[done : done + self._depth], *[0] * self._depth]
            drafts[name] = one.draft = self._searches.draft(
                name, one.context, model[: self._depth], overrules, Limits(_VOCABULARY, ())
            )
        if self._runner.shows_drafts:
            for name, length in self.planner.lengths(drafts, {}).items():
                running[name].length = length

    def _observe(self) -> None:
        step, outcomes, drafts, seconds = self._in_flight.popleft()
        for name, draft in drafts.items():
            self.planner.tracks.by_name[name].draft = draft
        self._now += seconds * self._random.lognormvariate(0, self._noise)
        review = self.planner.review(step, outcomes, None)
        self.planner.timed(self.steering.observe(review.step, self._now, review.departure))
