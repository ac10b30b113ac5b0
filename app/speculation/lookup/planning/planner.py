"""Each step's depth (the drafter's passes) and width (the tokens verified), with a lookup.

`Steering` still chooses the model's K, and is shown each step as if the model alone had drafted.
The planner skips the passes that a lookup makes needless, and gives each draft the width that pays.
`HostPlanner` is its form for vLLM's V1 runner, and `DevicePlanner` for V2.
"""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ...policy.steering import Steering
from ...policy.step import Step, StepCorrection, by_position
from ..draft import Draft, common_prefix_length
from .cost_model import GraphedCostModel, StepCostModel, StepShape
from .tracker import DraftTracker, TrackedRequest

# A depth of 0 is allowed only while the batch is copying, or `Steering` could never try the
# drafter. A batch is copying at this mean copy rate, or if the lookup should give a token each.
_MIN_COPY_RATE = 0.5
# Depths up to K are compared, and up to this one even where K is lower.
_MIN_DEPTH_COMPARED = 2
# If the lookup should give fewer tokens for each request, K is taken as the best depth.
_MIN_LOOKUP_TOKENS = 0.3
# One in this many steps is left to `Steering`, so that the later passes go on being graded.
_FULL_DEPTH_PERIOD = 24


class VerifiedDrafts(NamedTuple):
    """Each column has an entry for each request that a step decoded, even one with no draft."""

    req_ids: Sequence[str]
    num_verified: Sequence[int]
    # The accepted tokens, and the target's own.
    outputs: Sequence[Sequence[int]]


@dataclass(slots=True)
class StepGrades:
    # How many positions of the model's drafts can be graded.
    num_positions: int
    # For each request: the length of the model's own draft, and how much of it was right, whether
    # or not it was the draft that the step verified.
    model_lengths: list[int] = field(default_factory=list)
    model_accepted: list[int] = field(default_factory=list)
    # By request: how many of the prediction's tokens were verified, and how many accepted.
    predicted: dict[str, tuple[int, int]] = field(default_factory=dict)
    # By request: how many verified tokens only filled its draft up to the batch's width.
    padding: dict[str, int] = field(default_factory=dict)


class StepReview(NamedTuple):
    # What `Steering` is to observe.
    step: Step
    correction: StepCorrection
    grades: StepGrades


class EngineTraits(NamedTuple):
    # Steps that are scheduled before the outcome of the first is known.
    lag: int = 1
    # Whether a step's output comes before its drafts are made.
    drafts_late: bool = False
    # Whether the drafter makes its whole draft in one pass, at any depth.
    drafts_a_block: bool = False
    # The most tokens that a step may have and still run as a CUDA graph. None with no graphs.
    graph_tokens: int | None = None
    # The most tokens that the scheduler puts in a step.
    max_tokens: float = math.inf


class LookupPlanner(ABC):
    # How much faster than a narrower batch a wider one must be.
    _WIDENING_MARGIN = 1.0

    def __init__(
        self,
        steering: Steering,
        widths: Sequence[int],
        with_fixed_k: bool,
        engine: EngineTraits,
        depth_lag: int,
    ) -> None:
        self._steering, self._with_fixed_k, self._engine = steering, with_fixed_k, engine
        self._widths, self._max_width = widths, widths[-1]
        self.tracker = DraftTracker(steering.ceiling, self._max_width, depth_lag, engine.lag)
        self._costs = (
            GraphedCostModel(engine.graph_tokens) if engine.graph_tokens else StepCostModel()
        )
        # By batch size and depth: each width with its step's seconds, until the costs next change.
        self._prices: dict[tuple[int, int], list[tuple[int, float]]] = {}
        self._failure: str | None = None
        self._errors = self._spared_steps = self._depth_choices = self._num_reviews = 0
        self._last_depth = 0
        # For each step: the depth of the drafts that it verifies, and of those that it makes.
        self._in_flight: deque[tuple[int, int]] = deque()
        self._last_passes, self._last_shape = 0, StepShape(0, 0, 0)

    @property
    def active(self) -> bool:
        if self._failure or self._steering.has_failed:
            return False
        return self._steering.is_auto or (self._with_fixed_k and self._steering.num_spec_tokens > 0)

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def fail(self, cause: str) -> bool:
        """Turn the lookup off. False if an earlier error has done so already."""
        first, self._failure = self._failure is None, self._failure or cause
        self._errors += 1
        return first

    def to_track(self, req_ids: Sequence[str]) -> Sequence[str]:
        """Those of a step's requests that are to be added to the tracker."""
        return [req_id for req_id in req_ids if req_id not in self.tracker.requests]

    def remove(self, req_id: str) -> None:
        self.tracker.requests.pop(req_id, None)

    def depth(self, req_ids: Sequence[str]) -> int | None:
        """A depth below K, where the lookup is expected to give what further passes would.

        The step drafts for `req_ids`. None leaves the choice to `Steering`.
        """
        steering, tracker = self._steering, self.tracker
        if not (req_ids and self.active and steering.is_auto):
            return None
        k, batch, sample = steering.num_spec_tokens, len(req_ids), self._sample_of(req_ids)
        states = [request.states[-1] for request in sample]
        width, lookup_tokens = self._best_width(batch, 0, states)
        copy_rates = sum([request.copy_rate for request in sample])
        copying = lookup_tokens >= 1 or copy_rates >= _MIN_COPY_RATE * len(sample)
        if not copying and (lookup_tokens < _MIN_LOOKUP_TOKENS or not k):
            return None
        self._depth_choices += 1
        if self._depth_choices % _FULL_DEPTH_PERIOD == 0:
            return None
        survivals = zip(steering.survival(), tracker.lookup_only.mean(states), strict=False)
        prior = [model * (1 - lookup) for model, lookup in survivals]
        accepted = list(accumulate(tracker.pass_gains.mean(states, prior), initial=lookup_tokens))
        drafter_tokens = self._drafter_tokens()

        def throughput(depth: int) -> float:
            # The tokens that the model adds must be verified too.
            verified = min(max(depth, width + accepted[depth] - lookup_tokens), self._max_width)
            num_tokens = round(batch * (1 + verified))
            shape = StepShape(batch, num_tokens, self._passes(depth), drafter_tokens * (depth > 0))
            return (1 + accepted[depth]) / self._costs.seconds(shape)

        max_depth = max(k, _MIN_DEPTH_COMPARED)
        depths = [d for d in steering.choices if d <= max_depth and (d or copying)]
        best = max(depths, key=throughput)
        self._spared_steps += best == 0
        return best if best < max(k, 1) else None

    def scheduled(self, depth: int) -> None:
        """Call it for every step, once the depth is final."""
        self._in_flight.append((self._last_depth, depth))
        self._last_depth = depth

    def review(self, step: Step, results: VerifiedDrafts) -> StepReview:
        """Grade a finished step, and restate it for `Steering` with only the model's drafts."""
        verified_depth, depth = self._in_flight.popleft()
        passes = self._last_passes = self._passes_run(depth)
        if self._engine.drafts_late:
            passes, depth = self._passes(verified_depth), verified_depth
        self._num_reviews += 1
        grades = StepGrades(verified_depth)
        self._grade(results, grades)
        lengths, accepted, num_positions = self._gradable(grades)
        batch = step.num_decode_reqs
        shape = self._last_shape = StepShape(
            batch, batch + sum(step.verified), passes, step.drafter_tokens, step.prompt_tokens
        )
        model_shape = StepShape(batch, batch + sum(lengths), self._passes(depth), *shape[3:])
        time_ratio = 1.0
        if model_shape != shape:
            time_ratio = self._costs.seconds(shape) / self._costs.seconds(model_shape)
        return StepReview(
            replace(step, verified=by_position(lengths), accepted=by_position(accepted)),
            StepCorrection(time_ratio, sum(step.accepted), num_positions),
            grades,
        )

    def observe_time(self, seconds: float) -> None:
        """The time of the step that was last reviewed, or 0 if it is unknown."""
        if seconds > 0:
            self._costs.observe(self._last_shape, seconds)
            self._prices.clear()

    def report(self) -> dict[str, Any]:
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
        """Add each request to `grades` and to the tracker's counts, and learn from some."""

    @abstractmethod
    def _sample_of(self, req_ids: Sequence[str]) -> list[TrackedRequest]:
        """The tracked requests that stand for these."""

    def _count(
        self,
        req_id: str,
        draft: Draft | None,
        num_verified: int,
        output: Sequence[int],
        grades: StepGrades,
    ) -> None:
        """With no `draft`, the step verified the model's own."""
        num_accepted = len(output) - 1
        if draft is None:
            self.tracker.counts.add("model", num_verified, num_accepted)
            grades.model_lengths.append(num_verified)
            grades.model_accepted.append(num_accepted)
            return
        grades.model_lengths.append(len(draft.model))
        grades.model_accepted.append(common_prefix_length(draft.model, output))
        if (predicted := self.tracker.count(draft, num_verified, num_accepted))[0]:
            grades.predicted[req_id] = predicted
        # Padding is a real token, which by chance may be accepted.
        if (length := max(draft.num_kept + len(draft.tail.tokens), num_accepted)) < num_verified:
            grades.padding[req_id] = num_verified - length

    def _best_width(self, batch: int, depth: int, states: Sequence[int]) -> tuple[int, float]:
        """The best width for the whole batch, and the accepted tokens for each request at it."""
        survival = self.tracker.lookup_only.mean(states)
        if depth:
            # The model's own survival holds as far as it drafts, and the merged drafts' after that.
            other = self._steering.survival()[:depth] + self.tracker.merged.mean(states)[depth:]
            survival = [a if a > b else b for a, b in zip(survival, other, strict=True)]
        accepted, prices = [0, *accumulate(survival)], self._priced_widths(batch, depth)
        rates = [(1 + accepted[width]) / seconds for width, seconds in prices]
        enough = max(rates) / self._WIDENING_MARGIN
        best = next(width for (width, _), rate in zip(prices, rates, strict=True) if rate >= enough)
        return best, accepted[best]

    def _priced_widths(self, batch: int, depth: int) -> list[tuple[int, float]]:
        if (prices := self._prices.get((batch, depth))) is None:
            widths = [width for width in self._widths if width >= depth]
            # Past the step's budget, some of the requests would have to sit the step out.
            widths[1:] = [w for w in widths[1:] if batch * (1 + w) <= self._engine.max_tokens]
            shape = StepShape(batch, batch, self._passes(depth))
            seconds = self._costs.seconds_with_drafts(shape, batch * np.array(widths)).tolist()
            prices = self._prices[batch, depth] = list(zip(widths, seconds, strict=True))
        return prices

    def _passes(self, depth: int) -> int:
        """How often the drafter runs for a draft of that depth."""
        return min(depth, 1) if self._engine.drafts_a_block else depth

    # The methods below are for a subclass whose drafter may end a draft early.

    def _passes_run(self, depth: int) -> int:
        return self._passes(depth)

    def _drafter_tokens(self) -> int:
        """The `Step.drafter_tokens` of the next step, if it drafts."""
        return 0

    def _gradable(self, grades: StepGrades) -> tuple[list[int], list[int], int]:
        """The model's lengths, accepted tokens and positions that `Steering` may learn from."""
        return grades.model_lengths, grades.model_accepted, grades.num_positions
