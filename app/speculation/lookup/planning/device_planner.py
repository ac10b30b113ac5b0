"""The planner for the V2 runner, where the drafts stay on the device until they are verified.

With one GPU, the scheduler shares its thread with the worker's launches, and a step takes a few
milliseconds. So this planner counts every token, but follows only a sample of the requests, and
learns from only a sample of the steps' times.
"""

import random
from collections import Counter, deque
from collections.abc import Container, Sequence
from itertools import compress

from ...policy.steering import Steering
from ..records import PendingRecords, draft_of
from .grading import StepGrades
from .planner import EngineTraits, LookupPlanner, VerifiedDrafts
from .tracker import TrackedRequest

# The whole batch gets one width and one K, so a sample of this many requests stands for it.
_MAX_TRACKED = 8
# How many drafts a step learns from on average: more in the first steps, when little is known.
_EARLY_LEARN_RATE, _EARLY_STEPS, _LEARN_RATE = 2, 256, 0.5
# Up to this many requests, a loop is quicker than `StepGrades.add_batch`.
_MAX_LOOPED = 12
# Once `_WELL_TIMED` steps of one kind have been timed, only one in `_TIMING_PERIOD` of them is.
_WELL_TIMED, _TIMING_PERIOD = 8, 16
# A forecast changes slowly, so a chosen width is reused for up to this many steps. A lone request's
# width is reused only while its state is the same, so it can be kept for longer.
_REPLAN_PERIOD, _REPLAN_PERIOD_ALONE = 4, 16
# Wider drafts get tried because uncertain tokens are priced low, but nothing favours narrower ones.
# So of each `_GRAPH_PERIOD` steps that would be too wide for a CUDA graph, `_GRAPH_RUN` are cut to
# fit one, and so get timed.
_GRAPH_RUN, _GRAPH_PERIOD = 8, 256


class DevicePlanner(LookupPlanner):
    # Padding costs too little on a GPU to be timed well, so a wider draft must be clearly faster.
    _widening_margin = 1.03

    def __init__(
        self,
        steering: Steering,
        widths: Sequence[int],
        with_fixed_k: bool,
        engine: EngineTraits,
        alive: Container[str],
    ) -> None:
        """`alive` has the ids of the requests that have not finished."""
        # A draft's K is set one step before its width, so from a match that is one step staler.
        super().__init__(steering, widths, with_fixed_k, engine, k_staleness=engine.staleness + 1)
        self.records = PendingRecords(widths[-1], alive)
        self._random = random.Random(0)
        self._steps_by_kind: Counter[tuple[int, ...]] = Counter()
        self._steps_past_graphs = 0
        # Whether each of the last steps that were scheduled fits a graph.
        self._graphed: deque[bool] = deque(maxlen=engine.staleness + 2)
        # A cache of `_best_width`, by batch size, K, and a lone request's state.
        self._planned: dict[tuple[int, int, int], tuple[int, float]] = {}

    def to_track(self, req_ids: Sequence[str]) -> Sequence[str]:
        """One free place in the sample goes to the newest request. Several are filled at random."""
        if (places := _MAX_TRACKED - len(self.tracker.requests)) <= 0:
            return ()
        others = super().to_track(req_ids)
        if places == 1 or len(others) <= places:
            return others[-places:]
        return self._random.sample(others, places)

    def width(self, batch: int) -> int:
        """How many draft tokens each of the next step's `batch` requests verifies."""
        if not (self.active and (requests := self.tracker.requests.values())):
            return self._last_k
        width = self._best_width(batch, self._last_k, [r.states[-1] for r in requests])[0]
        if self._engine.graph_tokens is None:
            return width
        graph_width = self._engine.graph_tokens // batch - 1
        if self._last_k <= graph_width < width:
            self._steps_past_graphs += 1
            if _GRAPH_RUN <= self._steps_past_graphs % _GRAPH_PERIOD < 2 * _GRAPH_RUN:
                width = max(self._last_k, *(one for one in self._widths if one <= graph_width))
        self._graphed.append(width <= graph_width)
        return width

    def observe_time(self, seconds: float) -> None:
        # A step with no graph keeps the host busy launching kernels, which delays the output of the
        # step before it. So no time is learnt while the steps in flight are of both kinds.
        if any(self._graphed) and not all(self._graphed):
            return
        shape = self._last_shape
        sizes = shape.num_decode_reqs.bit_length(), (shape.decode_tokens - 1).bit_length()
        kind = self._steering.context, shape.passes, *sizes, shape.prompt_tokens > 0
        self._steps_by_kind[kind] = seen = self._steps_by_kind[kind] + (seconds > 0)
        if seen <= _WELL_TIMED or seen % _TIMING_PERIOD == 0:
            super().observe_time(seconds)
            self._planned.clear()

    def _best_width(self, batch: int, k: int, states: Sequence[int]) -> tuple[int, float]:
        key = batch, k, states[0] if batch == 1 else 0
        if (planned := self._planned.get(key)) is None:
            planned = self._planned[key] = super()._best_width(batch, k, states)
        return planned

    def _sample_of(self, req_ids: Sequence[str]) -> list[TrackedRequest]:
        return list(self.tracker.requests.values())

    def _grade(self, results: VerifiedDrafts, grades: StepGrades) -> None:
        req_ids, num_verified, outputs = results
        rows, tracker = self.records.take(req_ids), self.tracker
        indices = range(len(req_ids))
        if self._num_reviews % (_REPLAN_PERIOD if len(req_ids) > 1 else _REPLAN_PERIOD_ALONE) == 0:
            self._planned.clear()
        tracked = list(compress(indices, map(tracker.requests.__contains__, req_ids)))
        if len(req_ids) > _MAX_LOOPED:
            grades.add_batch(rows, *results)
            # In so large a batch only the sample's mean matters, so its halves take turns.
            tracked = tracked[self._num_reviews % 2 :: 2]
            drafts = {index: draft_of(rows[index]) for index in tracked}
        else:
            drafts = dict(enumerate(map(draft_of, rows)))
            for index, draft in drafts.items():
                grades.add(req_ids[index], draft, num_verified[index], outputs[index])

        learn_rate = _EARLY_LEARN_RATE if self._num_reviews < _EARLY_STEPS else _LEARN_RATE
        for index in tracked:
            if (draft := drafts[index]) is None:
                continue
            request, output = tracker.requests[req_ids[index]], outputs[index]
            if learn := self._random.random() * len(tracked) < learn_rate:
                model_survival = self._steering.acceptance.survival_if_drafted()
                tracker.observe_draft(request, draft, model_survival)
            # The next match is not known yet. If the output continued this one, it is the same.
            unbroken = tracker.observe_output(request, draft, output, learn) == len(output)
            request.push_state(draft.found.length + len(output) if unbroken else 0)
