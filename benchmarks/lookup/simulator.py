"""Known answers go through the real lookup and the real policy, at costs that are made up."""

import random
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from app.cpu.policy.host_planner import HostPlanner
from app.cpu.policy.searches import DraftLimits, Searches
from app.cpu.policy.steering import CpuSteering
from app.speculation.lookup.draft import Draft, common_prefix_length
from app.speculation.lookup.planning.device_planner import DevicePlanner
from app.speculation.lookup.planning.planner import EngineTraits, VerifiedDrafts
from app.speculation.lookup.records import rows_of
from app.speculation.policy import Steering, Step, k_values_up_to
from app.speculation.policy.step import by_position

# A step's time, from the draft tokens that it verifies and the drafter's passes.
StepCost = Callable[[int, int], float]
V1, V2_ASYNC = EngineTraits(), EngineTraits(staleness=2)
_VOCABULARY = 1 << 30


def gpu_like(width: int, passes: int) -> float:
    return 1 + 0.005 * width + 0.08 * passes


@dataclass(frozen=True)
class KnownAnswer:
    prompt: Sequence[int]
    answer: Sequence[int]
    # For each token of the answer, what the drafter proposes there if all before it is right.
    guesses: Sequence[int]
    prediction: Sequence[int] = ()
    scope: int = 0


@dataclass
class ServedTotals:
    tokens: int = 0
    steps: int = 0
    passes: int = 0
    verified: int = 0
    seconds: float = 0

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


@dataclass
class _RunningAnswer:
    request: KnownAnswer
    context: list[int]
    draft: Draft | None = None
    length: int = 0


class LookupSimulator:
    """Calls the planner in the order that the scheduler does on that runner."""

    def __init__(
        self,
        runner: EngineTraits,
        cost: StepCost,
        widths: Sequence[int] = (15,),
        max_k: int = 6,
        noise: float = 0.05,
        seed: int = 0,
    ) -> None:
        k_values = k_values_up_to(max_k)
        self._is_v2 = runner.staleness > V1.staleness
        self.steering = (Steering if self._is_v2 else CpuSteering)(k_values, min(3, max_k))
        self._max_width, all_widths = max(max_k, *widths), sorted({*k_values, *widths})
        self.planner = (
            DevicePlanner(self.steering, all_widths, True, runner, alive=())
            if self._is_v2
            else HostPlanner(self.steering, self._max_width, True, runner)
        )
        self._searches = Searches(self._max_width, _VOCABULARY, shared=True)
        self._runner, self._cost, self._noise = runner, cost, noise
        self._random, self._now, self._count = random.Random(seed), 0.0, 0
        self._k = 0
        self._in_flight: deque[tuple[Step, VerifiedDrafts, list[Draft | None], float]] = deque()

    def serve(self, waves: Sequence[Sequence[KnownAnswer]]) -> ServedTotals:
        """A prefill takes no time, and its token is not counted."""
        totals = ServedTotals()
        for wave in waves:
            running = dict(map(self._start, wave))
            self._step(running, ServedTotals(), prefill=True)
            while running:
                self._step(running, totals)
            while self._in_flight:
                self._observe()
        return totals

    def _start(self, request: KnownAnswer) -> tuple[str, _RunningAnswer]:
        self._count += 1
        req_id = str(self._count)
        self._searches.start(req_id, request.prompt, request.prediction, request.scope)
        return req_id, _RunningAnswer(request, list(request.prompt))

    def _step(
        self, running: dict[str, _RunningAnswer], totals: ServedTotals, prefill: bool = False
    ) -> None:
        planner, req_ids = self.planner, list(running)
        if isinstance(planner, DevicePlanner) and not prefill:
            width = planner.width(len(req_ids))
            for one in running.values():
                one.length = width
        for req_id in planner.to_track(req_ids):
            planner.tracker.add(req_id, bool(running[req_id].request.prediction))
        last, planned_k = self._k, planner.plan_k(req_ids)
        self._k = self.steering.choose(len(req_ids), self._now, planned_k)
        planner.scheduled(self._k)

        drafts = [one.draft for one in running.values()]
        widths = [one.length for one in running.values()]
        outputs = [self._verify(req_id, running) for req_id in req_ids]
        verified, accepted = by_position(widths), by_position(map(len, outputs))[1:]
        passes = last if self._is_v2 else self._k
        seconds = self._cost(sum(verified) + len(req_ids) - 1, passes)
        totals.tokens += len(req_ids) + sum(accepted)
        totals.steps, totals.seconds = totals.steps + 1, totals.seconds + seconds
        totals.passes, totals.verified = totals.passes + passes, totals.verified + sum(verified)
        step = Step(len(req_ids), verified, accepted)
        results = VerifiedDrafts(req_ids, widths, outputs)
        if prefill:
            step, results = Step(0, prompt_tokens=len(req_ids)), VerifiedDrafts([], [], [])
        self._in_flight.append((step, results, [] if prefill else drafts, seconds))
        while len(self._in_flight) >= self._runner.staleness:
            self._observe()
        self._draft(running)

    def _verify(self, req_id: str, running: dict[str, _RunningAnswer]) -> Sequence[int]:
        one = running[req_id]
        done = len(one.context) - len(one.request.prompt)
        remaining = one.request.answer[done:]
        accepted = (
            common_prefix_length(one.draft.tokens[: one.length], remaining) if one.draft else 0
        )
        output = remaining[: accepted + 1]
        one.context += output
        if len(output) == len(remaining):
            self._searches.finish(req_id, one.request.answer, one.request.scope)
            del running[req_id]
        return output

    def _draft(self, running: dict[str, _RunningAnswer]) -> None:
        drafts, override_lengths = {}, self.planner.tracker.acceptance.override_lengths
        for req_id, one in running.items():
            done = len(one.context) - len(one.request.prompt)
            model = [*one.request.guesses[done : done + self._k], *[0] * self._k]
            drafts[req_id] = one.draft = self._searches.draft(
                req_id,
                one.context,
                model[: self._k],
                override_lengths,
                DraftLimits(_VOCABULARY, ()),
            )
        if isinstance(self.planner, HostPlanner):
            for req_id, length in self.planner.lengths(drafts).items():
                running[req_id].length = length

    def _observe(self) -> None:
        step, results, drafts, seconds = self._in_flight.popleft()
        if isinstance(self.planner, DevicePlanner):
            self.planner.records.add(results.req_ids, rows_of(drafts, self._max_width))
        self._now += seconds * self._random.lognormvariate(0, self._noise)
        review = self.planner.review(step, results)
        self.planner.observe_time(self.steering.observe(review.step, self._now, review.correction))
        still_known = {req_id for _, later, *_ in self._in_flight for req_id in later.req_ids}
        for req_id in set(results.req_ids) - still_known - self._searches.by_req_id.keys():
            self.planner.remove(req_id)
