"""The planner for the V1 runner, where the scheduler sees each draft before it is verified."""

from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np

from ...speculation.lookup.draft import Draft
from ...speculation.lookup.planning.cost_model import StepShape
from ...speculation.lookup.planning.grading import StepGrades
from ...speculation.lookup.planning.planner import EngineTraits, LookupPlanner, VerifiedDrafts
from ...speculation.lookup.planning.tracker import TrackedRequest
from ...speculation.policy.steering import Steering

# Learning takes time for each request, so in a larger batch the requests take turns.
_MAX_LEARNT_PER_STEP = 16


class HostPlanner(LookupPlanner):
    def __init__(
        self, steering: Steering, max_width: int, with_fixed_k: bool, engine: EngineTraits
    ) -> None:
        super().__init__(steering, range(max_width + 1), with_fixed_k, engine, engine.staleness)
        # By request, the draft that the next step verifies.
        self._drafts: dict[str, Draft] = {}

    def remove(self, req_id: str) -> None:
        super().remove(req_id)
        self._drafts.pop(req_id, None)

    def lengths(self, drafts: Mapping[str, Draft]) -> dict[str, int]:
        """How many tokens of each draft to verify. Each request can have a width of its own."""
        if not drafts:
            return {}
        self._drafts.update(drafts)
        mean, batch = self._steering.acceptance.survival_if_drafted(), len(drafts)
        lengths, survivals = {}, {}
        for req_id, draft in drafts.items():
            request = self.tracker.requests[req_id]
            model_survival, min_length = self._model_prospects(req_id, draft, mean)
            survivals[req_id] = self.tracker.observe_draft(request, draft, model_survival)
            request.push_state(draft.found.length)
            lengths[req_id] = min(min_length, len(survivals[req_id]))
        # Rank the remaining tokens of all drafts by survival, and find how many are worth adding.
        base = batch + sum(sum(survivals[req_id][:n]) for req_id, n in lengths.items())
        remaining = (survivals[req_id][n:] for req_id, n in lengths.items())
        ranked = sorted(chain.from_iterable(remaining), reverse=True)
        shape = StepShape(batch, batch + sum(lengths.values()), self._last_shape.passes)
        seconds = self._costs.seconds_with_drafts(shape, np.arange(len(ranked) + 1))
        tokens = np.cumsum([base, *ranked])
        # Time that this step does not take goes to later steps, which give at least the throughput
        # of the drafter alone. So that is the least number of tokens that a second is worth.
        rate = max((tokens / seconds).max(), self._model_throughput(batch))
        if count := int(np.argmax(tokens - rate * seconds)):
            for req_id, survival in survivals.items():
                lengths[req_id] += sum(s >= ranked[count - 1] for s in survival[lengths[req_id] :])
        return lengths

    def _grade(self, results: VerifiedDrafts, grades: StepGrades) -> None:
        period = 1 + (len(results.req_ids) - 1) // _MAX_LEARNT_PER_STEP
        by_request = enumerate(zip(*results, strict=True), self._num_reviews)
        for turn, (req_id, num_verified, output) in by_request:
            draft = self._drafts.pop(req_id, None)
            grades.add(req_id, draft, num_verified, output)
            if draft is not None:
                learn = turn % period == 0
                self.tracker.observe_output(self.tracker.requests[req_id], draft, output, learn)
                if learn:
                    self._learn(req_id, output, grades.model_accepted[-1])

    def _sample_of(self, req_ids: Sequence[str]) -> list[TrackedRequest]:
        return [self.tracker.requests[req_id] for req_id in req_ids]

    def _model_seconds(self, batch: int, k: int) -> float:
        """The time of a step with only the drafter's tokens."""
        return self._costs.seconds(StepShape(batch, batch * (1 + k), self._passes(k)))

    def _model_throughput(self, batch: int) -> float:
        """Tokens per second with only the drafter's tokens, at the policy's K."""
        k = self._steering.num_spec_tokens
        return batch * self._steering.acceptance.tokens_per_step[k] / self._model_seconds(batch, k)

    def _model_prospects(
        self, req_id: str, draft: Draft, mean: Sequence[float]
    ) -> tuple[Sequence[float], int]:
        """The survival of the drafter's draft, and how many of its tokens to verify in any case.

        That is all of them, since K was chosen on the assumption that they are verified.
        """
        return mean, len(draft.model)

    def _learn(self, req_id: str, output: Sequence[int], model_accepted: int) -> None:
        """A subclass can learn more here from each request whose turn it is."""
