"""The planner for the V2 runner, where the drafts stay on the device until they are verified.

With one GPU, the scheduler shares its thread with the worker's launches, and a step takes a few
milliseconds. So this planner counts every token, but learns from only a sample of the requests
and of the steps' times.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import compress, count

import numpy as np

from ..steering import Steering
from .batch_grades import grade_batch
from .draft import common_prefix_length
from .planner import EngineTraits, LookupPlanner, StepGrades, VerifiedDrafts
from .records import MADE, NO_RECORDS, DraftRecords
from .tracker import SOURCES

_MAX_LEARNT_PER_STEP = 4
# With fewer requests than this, a loop is quicker than `grade_batch`.
_MIN_BATCH_GRADED = 8
# Once so many steps of one kind have been timed, only one in `_TIMING_PERIOD` of them is.
_WELL_TIMED, _TIMING_PERIOD = 16, 8


class DevicePlanner(LookupPlanner):
    # Padding costs too little on a GPU to be timed well, so a wider batch must be this much faster.
    _WIDENING_MARGIN = 1.03

    def __init__(
        self, steering: Steering, widths: Sequence[int], with_fixed_k: bool, engine: EngineTraits
    ) -> None:
        # A draft's depth is set one step before its width.
        super().__init__(steering, widths, with_fixed_k, engine, depth_lag=engine.lag + 1)
        # The worker's report on the drafts that the next reviewed step verifies.
        self.records = NO_RECORDS
        self._steps_by_kind: Counter[tuple[int, int, bool]] = Counter()

    def width(self, req_ids: Sequence[str]) -> int:
        """How many draft tokens every request of the next step verifies."""
        if not (self.active and req_ids):
            return self._last_depth
        return self._best_width(self._last_depth, self._states(req_ids))[0]

    def observe_time(self, seconds: float) -> None:
        shape = self._last_shape
        kind = shape.passes, shape.decode_tokens.bit_length(), shape.prompt_tokens > 0
        self._steps_by_kind[kind] = seen = self._steps_by_kind[kind] + (seconds > 0)
        if seen <= _WELL_TIMED or seen % _TIMING_PERIOD == 0:
            super().observe_time(seconds)

    def _grade(self, results: VerifiedDrafts, grades: StepGrades) -> None:
        records, self.records = self.records, NO_RECORDS
        requests, size = self.tracker.requests, len(results.req_ids)
        row_of = dict(compress(zip(records.req_ids, count()), records.rows[:, MADE].tolist()))
        rows = [row_of.pop(req_id, -1) if req_id in requests else -1 for req_id in results.req_ids]
        for req_id, row in row_of.items():  # These sat the step out, and verify their drafts later.
            if req_id in requests:
                requests[req_id].draft = records.draft(row)

        period = max(1, -(-size // _MAX_LEARNT_PER_STEP))
        learnt = range(self._num_reviews % period, size, period)
        in_batch = [row >= 0 and size >= len(learnt) + _MIN_BATCH_GRADED for row in rows]
        for index in learnt:
            in_batch[index] = False
        if any(in_batch):
            batch_rows = list(compress(rows, in_batch))
            self._grade_batch(results.select(in_batch), records, batch_rows, grades)
        survival = self._steering.survival(if_drafted=True)
        for index in [index for index, graded in enumerate(in_batch) if not graded]:
            req_id, output = results.req_ids[index], results.outputs[index]
            if rows[index] >= 0:
                requests[req_id].draft = records.draft(rows[index])
            request, learn = requests.get(req_id), index in learnt
            draft = request and request.draft
            if request and draft and learn:
                self.tracker.observe_draft(request, draft, survival)
            self._grade_one(req_id, results.num_verified[index], output, grades, learn)
            if request and draft:
                unbroken = common_prefix_length(draft.found.tokens, output) == len(output)
                self.tracker.push_state(request, (draft.found.length + len(output)) * unbroken)

    def _grade_batch(
        self, results: VerifiedDrafts, records: DraftRecords, rows: list[int], grades: StepGrades
    ) -> None:
        req_ids, num_verified, outputs = results
        requests = list(map(self.tracker.requests.__getitem__, req_ids))
        rates = [request.copy_rate for request in requests]
        batch = grade_batch(records.rows[rows], records.depth, num_verified, outputs, rates)
        for request, rate, state in zip(
            requests, batch.copy_rates.tolist(), batch.states.tolist(), strict=True
        ):
            request.copy_rate, request.draft = rate, None
            request.states.append(state)
        for source, counts in zip(SOURCES, batch.by_source.sum(axis=2).T.tolist(), strict=True):
            self.tracker.counts.add(source, *counts)
        grades.model_lengths.extend([records.depth] * len(rows))
        grades.model_accepted.extend(batch.model_accepted.tolist())
        verified, accepted = batch.by_source[:, SOURCES.index("prediction")].tolist()
        predicted = zip(req_ids, zip(verified, accepted, strict=True), strict=True)
        grades.predicted.update(compress(predicted, verified))
        padding = (np.array(num_verified) - batch.by_source[0].sum(axis=0)).tolist()
        grades.padding.update(compress(zip(req_ids, padding, strict=True), padding))
