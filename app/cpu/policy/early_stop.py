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
from ...speculation.lookup.planning.grading import StepGrades
from ...speculation.lookup.planning.match_acceptance import (
    BUCKET_LENGTHS,
    NEVER,
    RunningMeans,
    copy_level,
)
from ...speculation.lookup.planning.planner import EngineTraits, VerifiedDrafts
from ...speculation.policy.steering import Steering
from ...speculation.policy.step import Step
from .drafter_prefill import SkippingShape, SkippingStep
from .host_planner import HostPlanner
from .skipping import SkippedDrafter

_NUM_BINS = 10
# In a larger batch, it is rare that the lookup can take over for every request.
_MAX_TAKEOVER_BATCH = 4


class EarlyStopRule(NamedTuple):
    # For each bin of the drafter's probability, how often such a token is accepted.
    acceptance_by_bin: Sequence[float]
    # Another pass pays while the drafts so far are accepted with at least this mean probability.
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
        # Whether the drafter could stop early in the step that was last scheduled.
        self._stops = False
        # For each step in flight, whether it could when it made the drafts that the step verifies.
        self._stopped_in_flight: deque[bool] = deque()

    def remove(self, req_id: str) -> None:
        super().remove(req_id)
        self._draft_bins.pop(req_id, None)

    def plan_k(self, req_ids: Sequence[str]) -> int | None:
        drafting = self._steering.num_spec_tokens > 0
        if self._can_stop and drafting and len(req_ids) <= _MAX_TAKEOVER_BATCH:
            return None  # The worker decides, because it sees this step's tokens first.
        return super().plan_k(req_ids)

    def scheduled(self, k: int) -> None:
        super().scheduled(k)
        self._stopped_in_flight.append(self._stops)
        self._stops = bool(k) and self._can_stop and self.active and self._steering.is_auto

    def stop_rule(self, req_ids: Sequence[str]) -> EarlyStopRule | None:
        """The rule that the drafter follows in place of K, if any, in the step just scheduled."""
        if not self._stops:
            return None
        batch, max_k = max(1, len(req_ids)), self._steering.max_k
        first = self._steering.acceptance.rates[0]
        # One more draft token adds this time to a step, for a pass and for its verification.
        added = (self._model_seconds(batch, max_k) - self._model_seconds(batch, 0)) / max_k
        min_survival = float(self._model_throughput(batch) * added / (batch * max(first, 0.1)))
        # Beside a match, a pass gains only if the match is wrong, and adds no token to verify.
        one_pass = self._costs.seconds(StepShape(batch, batch, 2))
        one_pass -= self._costs.seconds(StepShape(batch, batch, 1))
        min_match_rate = 1 - min_survival * one_pass / max(added, one_pass, 1e-9)
        takeover_lengths = {
            req_id: self._shortest_matches(req_id, min_match_rate)
            for req_id in (req_ids if batch <= _MAX_TAKEOVER_BATCH else ())
        }
        return EarlyStopRule(self._acceptance.values, min_survival, takeover_lengths)

    def _shortest_matches(self, req_id: str, rate: float) -> list[int]:
        """By text, the shortest match whose next token is right with at least that probability."""
        level = copy_level(self.tracker.requests[req_id].copy_rate)
        by_text = (rates[level].values for rates in self.tracker.acceptance.rates)
        return [
            next((n for n, p in zip(BUCKET_LENGTHS, rates, strict=True) if n and p >= rate), NEVER)
            for rates in by_text
        ]

    def _next_step_seconds(self, shapes: Sequence[StepShape]) -> list[float]:
        """A step that runs the drafter must first backfill its KV cache."""
        backfill = self._drafter.backfill_tokens()
        return [self._costs.seconds(_with_prefill(s, backfill if s.passes else 0)) for s in shapes]

    def _shapes(self, step: Step, model_tokens: int, passes: int) -> tuple[StepShape, StepShape]:
        assert isinstance(step, SkippingStep)
        real, model_only = super()._shapes(step, model_tokens, passes)
        if self.reported_bins:  # The drafter may have stopped before K.
            real.passes = max(map(len, self.reported_bins.values()))
            self._spared_steps += real.passes == 0
        prefilled = step.drafter_tokens
        return _with_prefill(real, prefilled), _with_prefill(model_only, prefilled)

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

    def _grade(self, results: VerifiedDrafts, grades: StepGrades) -> None:
        super()._grade(results, grades)
        if self._stopped_in_flight.popleft():
            # Later tokens are drafted only where the drafter is confident, so their rates would be
            # biased. `Steering` is shown drafts of K tokens, and learns only the first position.
            k, lengths = grades.num_positions, grades.model_lengths
            grades.num_positions, grades.model_lengths = int(any(lengths)), [k] * len(lengths)
            grades.model_accepted = [min(1, accepted) for accepted in grades.model_accepted]


def _with_prefill(shape: StepShape, drafter_tokens: int) -> StepShape:
    if not drafter_tokens:
        return shape
    return SkippingShape(
        shape.num_decode_reqs,
        shape.decode_tokens,
        shape.passes,
        shape.prompt_tokens,
        drafter_tokens,
    )
