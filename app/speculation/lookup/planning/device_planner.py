"""The planner for the V2 runner, where the drafts stay on the device until they are verified.

With one GPU, the scheduler shares its thread with the worker's launches, and a step takes a few
milliseconds. So this planner counts every token, but follows only a sample of the requests, and
learns from only a sample of the steps' times.
"""

import random
from collections import Counter, deque
from collections.abc import Container, Sequence
from itertools import compress

import numpy as np

from ...policy.steering import Steering
from ..records import PendingRecords, draft_of
from .batch_counts import count_batch
from .planner import EngineTraits, LookupPlanner, StepGrades, VerifiedDrafts
from .tracker import TrackedRequest

# The whole batch gets one width and depth, which so many of its requests stand for.
_MAX_TRACKED = 8
# How many drafts a step learns from on average: more in the first steps, when little is known.
_EARLY_LEARN_RATE, _EARLY_STEPS, _LEARN_RATE = 2, 256, 0.5
# Up to this many requests, a loop is quicker than `count_batch`.
_MAX_LOOPED = 12
# Once so many steps of one kind have been timed, only one in `_TIMING_PERIOD` of them is.
_WELL_TIMED, _TIMING_PERIOD = 8, 16
# A forecast changes slowly, so a width is kept for up to this many steps. With one request that
# holds only while its state is the same, and so it may be kept for longer.
_REPLAN_PERIOD, _REPLAN_PERIOD_ALONE = 4, 16
# Wider drafts are tried because they are priced low. But nothing would time a narrower one that
# fits a CUDA graph, so that is tried for a run of steps in each period of steps with no graph.
_GRAPH_RUN, _GRAPH_PERIOD = 8, 256


class DevicePlanner(LookupPlanner):
    # Padding costs too little on a GPU to be timed well, so a wider batch must be this much faster.
    _WIDENING_MARGIN = 1.03

    def __init__(
        self,
        steering: Steering,
        widths: Sequence[int],
        with_fixed_k: bool,
        engine: EngineTraits,
        alive: Container[str],
    ) -> None:
        """`alive` has the ids of the requests that have not finished."""
        # A draft's depth is set one step before its width.
        super().__init__(steering, widths, with_fixed_k, engine, depth_lag=engine.lag + 1)
        self.records = PendingRecords(widths[-1], alive)
        self._random = random.Random(0)
        self._steps_by_kind: Counter[tuple[int, ...]] = Counter()
        self._steps_past_graphs = 0
        # Whether each of the last steps that were scheduled fits a graph.
        self._graphed: deque[bool] = deque(maxlen=engine.lag + 2)
        self._planned: dict[tuple[int, int, int], tuple[int, float]] = {}

    def to_track(self, req_ids: Sequence[str]) -> Sequence[str]:
        """A free place goes to the newest request, and several to a random choice of them."""
        if (places := _MAX_TRACKED - len(self.tracker.requests)) <= 0:
            return ()
        others = super().to_track(req_ids)
        if places == 1 or len(others) <= places:
            return others[-places:]
        return self._random.sample(others, places)

    def width(self, batch: int) -> int:
        """How many draft tokens each of the next step's `batch` requests verifies."""
        if not (self.active and (requests := self.tracker.requests.values())):
            return self._last_depth
        width = self._best_width(batch, self._last_depth, [r.states[-1] for r in requests])[0]
        if self._engine.graph_tokens is None:
            return width
        room = self._engine.graph_tokens // batch - 1
        if self._last_depth <= room < width:
            self._steps_past_graphs += 1
            if _GRAPH_RUN <= self._steps_past_graphs % _GRAPH_PERIOD < 2 * _GRAPH_RUN:
                width = max(self._last_depth, *(one for one in self._widths if one <= room))
        self._graphed.append(width <= room)
        return width

    def observe_time(self, seconds: float) -> None:
        # Where the host sets the pace, the launches of one step delay the output of the one before.
        if any(self._graphed) and not all(self._graphed):
            return
        num_reqs, num_tokens, passes, _, prompt_tokens = self._last_shape
        kind = passes, num_reqs.bit_length(), (num_tokens - 1).bit_length(), prompt_tokens > 0
        self._steps_by_kind[kind] = seen = self._steps_by_kind[kind] + (seconds > 0)
        if seen <= _WELL_TIMED or seen % _TIMING_PERIOD == 0:
            super().observe_time(seconds)
            self._planned.clear()

    def _best_width(self, batch: int, depth: int, states: Sequence[int]) -> tuple[int, float]:
        key = batch, depth, states[0] if batch == 1 else 0
        if (planned := self._planned.get(key)) is None:
            planned = self._planned[key] = super()._best_width(batch, depth, states)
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
            self._count_batch(results, rows, grades)
            # In so large a batch only the sample's mean matters, so its halves take turns.
            tracked = tracked[self._num_reviews % 2 :: 2]
            drafts = {index: draft_of(rows[index]) for index in tracked}
        else:
            drafts = dict(enumerate(map(draft_of, rows)))
            for index, draft in drafts.items():
                self._count(req_ids[index], draft, num_verified[index], outputs[index], grades)

        learn_rate = _EARLY_LEARN_RATE if self._num_reviews < _EARLY_STEPS else _LEARN_RATE
        for index in tracked:
            if (draft := drafts[index]) is None:
                continue
            request, output = tracker.requests[req_ids[index]], outputs[index]
            if learn := self._random.random() * len(tracked) < learn_rate:
                tracker.observe_draft(request, draft, self._steering.survival(if_drafted=True))
            unbroken = tracker.follow(request, draft, output, learn) == len(output)
            tracker.push_state(request, (draft.found.length + len(output)) * unbroken)

    def _count_batch(self, results: VerifiedDrafts, rows: np.ndarray, grades: StepGrades) -> None:
        req_ids, counts = results.req_ids, count_batch(rows, *results[1:])
        grades.model_lengths = counts.model_lengths.tolist()
        grades.model_accepted = counts.model_accepted.tolist()
        self.tracker.counts.add("model", *counts.model.sum(axis=1).tolist())
        self.tracker.counts.add("lookup", *counts.lookup.sum(axis=1).tolist())
        if counts.prediction.any():
            verified, accepted = counts.prediction.tolist()
            self.tracker.counts.add("prediction", sum(verified), sum(accepted))
            by_request = zip(req_ids, zip(verified, accepted, strict=True), strict=True)
            grades.predicted = dict(compress(by_request, verified))
        if counts.padding.any():
            grades.padding = dict(zip(req_ids, counts.padding.tolist(), strict=True))
