"""Chooses how many of the drafter's passes to run in each step, and how many tokens to verify.

`Steering` still learns the best K for the drafter alone, and is shown each step as if the lookup
had not run. The planner lowers that K where the lookup is expected to give the same tokens.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ....engine_counters import LookupCounters
from ...policy.steering import Steering
from ...policy.step import Step, StepCorrection, by_position
from .cost_model import GraphedCostModel, StepCostModel, StepShape
from .grading import StepGrades
from .tracker import DraftTracker, TrackedRequest

# The planner sets K to 0 only while the batch is copying, or `Steering` could never try the
# drafter. A batch is copying at this mean copy rate, or if the lookup should give a token each.
_MIN_COPY_RATE = 0.5
# The K values up to the policy's are compared, and up to this one even where the policy's is lower.
_MIN_K_COMPARED = 2
# If the lookup should give each request fewer tokens than this, the policy's K stands.
_MIN_LOOKUP_TOKENS = 0.3
# One in this many steps is left to `Steering`, so that the later passes go on being graded.
_FULL_K_PERIOD = 24


class VerifiedDrafts(NamedTuple):
    """Each field has an entry for each request that a step decoded, even one with no draft."""

    req_ids: Sequence[str]
    num_verified: Sequence[int]
    # The accepted tokens, followed by the target's own.
    outputs: Sequence[Sequence[int]]


class StepReview(NamedTuple):
    # These two are for `Steering.observe`.
    step: Step
    correction: StepCorrection
    grades: StepGrades


class EngineTraits(NamedTuple):
    # The staleness of the matches when a width is chosen. It is 2 under async scheduling.
    staleness: int = 1
    # Whether the drafter makes its whole draft in one pass, at any K.
    drafts_a_block: bool = False
    # The most tokens that a step may have and still run as a CUDA graph, or None with no graphs.
    graph_tokens: int | None = None
    # The most tokens that the scheduler puts in a step.
    max_tokens: float = math.inf


class LookupPlanner(ABC):
    """For each step, call `plan_k` and `scheduled`, and later `review` and `observe_time`."""

    # A wider draft is chosen only if it is expected to be this many times as fast.
    _widening_margin = 1.0

    def __init__(
        self,
        steering: Steering,
        widths: Sequence[int],
        with_fixed_k: bool,
        engine: EngineTraits,
        k_staleness: int,
    ) -> None:
        self._steering, self._with_fixed_k, self._engine = steering, with_fixed_k, engine
        self._widths = widths
        self.tracker = DraftTracker(steering.max_k, widths[-1], k_staleness, engine.staleness)
        graph_tokens = engine.graph_tokens
        # Each bucket of context lengths has its own prices.
        self._costs_by_context: dict[int, GraphedCostModel | StepCostModel] = defaultdict(
            lambda: GraphedCostModel(graph_tokens) if graph_tokens else StepCostModel()
        )
        self._costs = self._costs_by_context[steering.context]
        # A cache of `_priced_widths` by batch size and K, which holds until the costs next change.
        self._prices: dict[tuple[int, int], list[tuple[int, float]]] = {}
        # The requests that have the gateway's hints in the place of a client's prediction.
        self.hinted: set[str] = set()
        self._failure: str | None = None
        # A spared step is one in which the lookup made the drafter needless.
        self._errors = self._spared_steps = self._num_plans = self._num_reviews = 0
        # For each step, the K of the drafts that it verifies, and of those that it makes.
        self._in_flight: deque[tuple[int, int]] = deque()
        self._last_k, self._last_shape = 0, StepShape(0, 0, 0)

    @property
    def active(self) -> bool:
        if self._failure or self._steering.has_failed:
            return False
        return self._steering.is_auto or (self._with_fixed_k and self._steering.num_spec_tokens > 0)

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def fail(self, cause: str) -> bool:
        """Turn the lookup off, and return whether this is the first error to cause that."""
        first, self._failure = self._failure is None, self._failure or cause
        self._errors += 1
        return first

    def to_track(self, req_ids: Sequence[str]) -> Sequence[str]:
        """Those of a step's requests that the caller is to add to the tracker."""
        return [req_id for req_id in req_ids if req_id not in self.tracker.requests]

    def remove(self, req_id: str) -> None:
        self.tracker.requests.pop(req_id, None)
        self.hinted.discard(req_id)

    def plan_k(self, req_ids: Sequence[str]) -> int | None:
        """A lower K for a step that drafts for `req_ids`, or None to leave K to `Steering`."""
        steering = self._steering
        if not (req_ids and self.active and steering.is_auto):
            return None
        policy_k, batch, sample = steering.num_spec_tokens, len(req_ids), self._sample_of(req_ids)
        states = [request.states[-1] for request in sample]
        width, lookup_tokens = self._best_width(batch, 0, states)
        copy_rates = sum([request.copy_rate for request in sample])
        copying = lookup_tokens >= 1 or copy_rates >= _MIN_COPY_RATE * len(sample)
        if not copying and (lookup_tokens < _MIN_LOOKUP_TOKENS or not policy_k):
            return None
        self._num_plans += 1
        if self._num_plans % _FULL_K_PERIOD == 0:
            return None

        accepted = self._accepted_by_k(states, lookup_tokens)
        highest, shapes = max(policy_k, _MIN_K_COMPARED), []
        k_values = [k for k in steering.k_values if k <= highest and (k or copying)]
        for k in k_values:  # The tokens that the drafter adds must be verified too.
            verified = min(max(k, width + accepted[k] - lookup_tokens), self._widths[-1])
            shapes.append(StepShape(batch, round(batch * (1 + verified)), self._passes(k)))
        prices = zip(k_values, self._next_step_seconds(shapes), strict=True)
        rates = [(1 + accepted[k]) / seconds for k, seconds in prices]
        best = k_values[rates.index(max(rates))]
        self._spared_steps += best == 0
        return best if best < max(policy_k, 1) else None

    def scheduled(self, k: int) -> None:
        """Call this for every step, once its K is final."""
        self._in_flight.append((self._last_k, k))
        self._last_k = k
        if (costs := self._costs_by_context[self._steering.context]) is not self._costs:
            self._costs = costs
            self._prices.clear()

    def review(self, step: Step, results: VerifiedDrafts) -> StepReview:
        """Grade a finished step, and restate it for `Steering` with only the drafter's tokens."""
        verified_k, drafted_k = self._in_flight.popleft()
        self._num_reviews += 1
        grades = StepGrades(self.tracker.counts, verified_k, self.hinted)
        self._grade(results, grades)
        passes = self._passes(self._steering.timed_k(verified_k, drafted_k))
        real, model_only = self._shapes(step, sum(grades.model_lengths), passes)
        self._last_shape, time_ratio = real, 1.0
        if model_only != real:
            time_ratio = self._costs.seconds(real) / self._costs.seconds(model_only)
        verified, accepted = by_position(grades.model_lengths), by_position(grades.model_accepted)
        correction = StepCorrection(time_ratio, sum(step.accepted), grades.num_positions)
        return StepReview(replace(step, verified=verified, accepted=accepted), correction, grades)

    def observe_time(self, seconds: float) -> None:
        """Learn the time of the step that was last reviewed. 0 means that it is unknown."""
        if seconds > 0:
            self._costs.observe(self._last_shape, seconds)
            self._prices.clear()

    def report(self) -> LookupCounters:
        reason = "The lookup drafts wherever that is expected to pay."
        if self._failure:
            reason = f"The lookup failed with {self._failure}, and is off. The log has the cause."
        elif not self.active:
            reason = f"The lookup is off while K is fixed at {self._steering.num_spec_tokens}."
        return {
            "active": self.active,
            "errors": self._errors,
            "reason": reason,
            "drafted": dict(self.tracker.counts.drafted),
            "accepted": dict(self.tracker.counts.accepted),
            "spared_steps": self._spared_steps,
        }

    @abstractmethod
    def _grade(self, results: VerifiedDrafts, grades: StepGrades) -> None:
        """Add every request to `grades`, and have the tracker learn from some of them."""

    @abstractmethod
    def _sample_of(self, req_ids: Sequence[str]) -> list[TrackedRequest]:
        """The tracked requests that stand for these."""

    def _accepted_by_k(self, states: Sequence[int], lookup_tokens: float) -> list[float]:
        """The draft tokens that a request should have accepted at each K, with the lookup's."""
        # Until its gain is measured, a pass is assumed to gain where only the drafter is right.
        lookup_survival = self.tracker.lookup_only.mean(states)
        survivals = zip(self._steering.acceptance.survival(), lookup_survival, strict=False)
        prior = [model * (1 - lookup) for model, lookup in survivals]
        return list(accumulate(self.tracker.pass_gains.mean(states, prior), initial=lookup_tokens))

    def _best_width(self, batch: int, k: int, states: Sequence[int]) -> tuple[int, float]:
        """The best width for the whole batch, and the accepted tokens for each request at it."""
        survival = self.tracker.lookup_only.mean(states)
        if k:
            # The drafter's own survival holds as far as it drafts, and the merged drafts' after it.
            other = self._steering.acceptance.survival()[:k] + self.tracker.merged.mean(states)[k:]
            survival = [a if a > b else b for a, b in zip(survival, other, strict=True)]
        accepted, prices = [0, *accumulate(survival)], self._priced_widths(batch, k)
        rates = [(1 + accepted[width]) / seconds for width, seconds in prices]
        enough = max(rates) / self._widening_margin
        best = next(width for (width, _), rate in zip(prices, rates, strict=True) if rate >= enough)
        return best, accepted[best]

    def _priced_widths(self, batch: int, k: int) -> list[tuple[int, float]]:
        """Each width that a step may have, with the seconds that the step would take."""
        if (prices := self._prices.get((batch, k))) is None:
            widths = [width for width in self._widths if width >= k]
            # Past the step's token budget, some of the requests would have to sit the step out.
            widths[1:] = [w for w in widths[1:] if batch * (1 + w) <= self._engine.max_tokens]
            shape = StepShape(batch, batch, self._passes(k))
            seconds = self._costs.seconds_with_drafts(shape, batch * np.array(widths)).tolist()
            prices = self._prices[batch, k] = list(zip(widths, seconds, strict=True))
        return prices

    def _next_step_seconds(self, shapes: Sequence[StepShape]) -> list[float]:
        return list(map(self._costs.seconds, shapes))

    def _shapes(self, step: Step, model_tokens: int, passes: int) -> tuple[StepShape, StepShape]:
        """The step as it ran, and as it would have run with only the drafter's tokens."""
        batch = step.num_decode_reqs
        return (
            StepShape(batch, batch + sum(step.verified), passes, step.prompt_tokens),
            StepShape(batch, batch + model_tokens, passes, step.prompt_tokens),
        )

    def _passes(self, k: int) -> int:
        """How many times the drafter runs to propose K tokens."""
        return min(k, 1) if self._engine.drafts_a_block else k
