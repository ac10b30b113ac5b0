"""The lookup's planner for a skipped draft model, which may also end each draft early.

The worker stops drafting by an `EarlyStopRule`, and reports the drafter's probability for each
token. A probability is passed as its bin: the number of whole tenths in it.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from ...speculation.lookup.draft import Draft
from ...speculation.lookup.planning.cost_model import StepShape
from ...speculation.lookup.planning.match_acceptance import RunningMeans, copy_level
from ...speculation.lookup.planning.planner import (
    EngineTraits,
    StepGrades,
    StepReview,
    VerifiedDrafts,
)
from ...speculation.policy.steering import Steering
from ...speculation.policy.step import Step
from .host_planner import HostPlanner
from .skipping import SkippedDrafter

_NUM_BINS = 10
# In a larger batch, it is rare that the lookup can take over for every request.
_MAX_TAKEOVER_BATCH = 4


class EarlyStopRule(NamedTuple):
    # For each bin of the drafter's probability, how often such a token is accepted.
    acceptance_by_bin: Sequence[float]
    # Another pass pays while the drafts so far are accepted with this mean probability.
    min_survival: float
    # By request and text: the match length from which the lookup takes over from the drafter.
    takeover_lengths: Mapping[str, Sequence[int]]


class EarlyStopPlanner(HostPlanner):
    def __init__(
        self,
        steering: Steering,
        max_width: int,
        with_fixed_k: bool,
        drafter: SkippedDrafter,
        can_stop: bool,
    ) -> None:
        super().__init__(steering, max_width, with_fixed_k, EngineTraits())
        self._drafter, self._can_stop = drafter, can_stop
        self._acceptance = RunningMeans([(n + 1) / (_NUM_BINS + 0.5) for n in range(_NUM_BINS)])
        # By request, the bins of the drafts that the worker has just made.
        self.reported_bins: Mapping[str, Sequence[int]] = {}
        # The same, kept until those drafts have been verified.
        self._draft_bins: dict[str, Sequence[int]] = {}
        # Whether the drafter could stop early: in the last step, and in the step before each of
        # those in flight, which made the drafts that it verifies.
        self._stops = False
        self._stopped_in_flight: deque[bool] = deque()

    def remove(self, req_id: str) -> None:
        super().remove(req_id)
        self._draft_bins.pop(req_id, None)

    def depth(self, req_ids: Sequence[str]) -> int | None:
        drafting = self._steering.num_spec_tokens > 0
        if self._can_stop and drafting and len(req_ids) <= _MAX_TAKEOVER_BATCH:
            return None  # The worker decides, because it sees this step's tokens first.
        return super().depth(req_ids)

    def scheduled(self, depth: int) -> None:
        super().scheduled(depth)
        self._stopped_in_flight.append(self._stops)
        self._stops = bool(depth) and self._can_stop and self.active and self._steering.is_auto

    def stop_rule(self, req_ids: Sequence[str]) -> EarlyStopRule | None:
        """For the step just scheduled. With a rule, the drafter follows it in place of K."""
        if not self._stops:
            return None
        batch, tracker = max(1, len(req_ids)), self.tracker
        ceiling, first = self._steering.ceiling, self._steering.survival()[0]
        # What one more draft token adds to a step: a pass, and its verification.
        added = (self._model_seconds(batch, ceiling) - self._model_seconds(batch, 0)) / ceiling
        min_survival = float(self._model_throughput(batch) * added / (batch * max(first, 0.1)))
        # Beside a match, a pass gains only if the match is wrong, and adds no token to verify.
        one_pass = self._costs.seconds(StepShape(batch, batch, 2))
        one_pass -= self._costs.seconds(StepShape(batch, batch, 1))
        min_match_rate = 1 - min_survival * one_pass / max(added, one_pass, 1e-9)
        takeover_lengths = {
            req_id: tracker.acceptance.min_lengths(
                min_match_rate, copy_level(tracker.requests[req_id].copy_rate)
            )
            for req_id in (req_ids if batch <= _MAX_TAKEOVER_BATCH else ())
        }
        return EarlyStopRule(self._acceptance.values, min_survival, takeover_lengths)

    def review(self, step: Step, results: VerifiedDrafts) -> StepReview:
        review = super().review(step, results)
        self._spared_steps += self._reported_passes() == 0
        return review

    def _reported_passes(self) -> int | None:
        return max(map(len, self.reported_bins.values()), default=None)

    def _passes_run(self, depth: int) -> int:
        reported = self._reported_passes()
        return depth if reported is None else reported

    def _drafter_tokens(self) -> int:
        return self._drafter.backfill_tokens()

    def _model_prospects(
        self, req_id: str, draft: Draft, mean: Sequence[float]
    ) -> tuple[Sequence[float], int]:
        """With the drafter's own probabilities, each token is verified only on its merits."""
        bins = self._draft_bins[req_id] = self.reported_bins.get(req_id, ())
        if not bins:
            return super()._model_prospects(req_id, draft, mean)
        return list(accumulate((self._acceptance.values[n] for n in bins), mul)), 0

    def _learn(self, req_id: str, output: Sequence[int], model_accepted: int) -> None:
        num_graded = min(model_accepted + 1, len(output))
        for position, n in enumerate(self._draft_bins.get(req_id, ())[:num_graded]):
            self._acceptance.observe(n, position < model_accepted)

    def _gradable(self, grades: StepGrades) -> tuple[list[int], list[int], int]:
        if not self._stopped_in_flight.popleft():
            return super()._gradable(grades)
        # Later tokens are drafted only where the drafter is confident, so their rates are biased.
        return (
            [grades.num_positions] * len(grades.model_lengths),
            [min(1, accepted) for accepted in grades.model_accepted],
            int(any(grades.model_lengths)),
        )
