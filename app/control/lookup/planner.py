"""Each step's depth (the drafter's passes) and width (the tokens verified), with a lookup.

`Steering` still chooses the model's K, and is shown each step as if the model alone had drafted.
The planner skips the passes that a lookup makes needless, and gives each draft the width that pays.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..steering import Steering
from ..step import Step, StepCorrection, by_position
from .cost_model import StepCostModel, StepShape
from .draft import Draft, common_prefix_length
from .tracker import DraftTracker

# Learning takes time for each request, so in a larger batch the requests take turns.
_MAX_LEARNT_PER_STEP = 16
# A depth of 0 is allowed only while the batch is copying, or `Steering` could never try the
# drafter. A batch is copying at this mean copy rate, or if the lookup should give a token each.
_MIN_COPY_RATE = 0.5
# Depths up to K are compared, and up to this one even where K is lower.
_MIN_DEPTH_COMPARED = 2
# If the lookup should give fewer tokens for each request, K is taken as the best depth.
_MIN_LOOKUP_TOKENS = 0.3
# One in this many steps is left to `Steering`, so that the later passes go on being graded.
_FULL_DEPTH_PERIOD = 24
# Padding costs too little on a GPU to be timed well, so a wider batch must be this much faster.
_WIDENING_MARGIN = 1.03


class VerifiedDraft(NamedTuple):
    req_id: str
    num_verified: int
    # The accepted tokens, and the target's own.
    output: Sequence[int]


class ModelDrafts(NamedTuple):
    """The model's own drafts in one step, whether or not they were the ones verified."""

    # For each request.
    lengths: list[int]
    accepted: list[int]
    # How many positions can be graded.
    num_positions: int


class StepReview(NamedTuple):
    # What `Steering` is to observe.
    step: Step
    correction: StepCorrection
    # By request: how many of the prediction's tokens were verified, and how many accepted.
    predicted: dict[str, tuple[int, int]]


class RunnerTraits(NamedTuple):
    # Whether the scheduler sees each draft before it is verified.
    shows_drafts: bool
    # Steps that are scheduled before the outcome of the first is known.
    lag: int = 1
    # Whether a step's output comes before its drafts are made.
    drafts_late: bool = False


class LookupPlanner:
    def __init__(
        self, steering: Steering, widths: Sequence[int], with_fixed_k: bool, runner: RunnerTraits
    ) -> None:
        self._steering, self._with_fixed_k, self._runner = steering, with_fixed_k, runner
        self._max_width = widths[-1]
        self._widths = np.arange(self._max_width + 1) if runner.shows_drafts else np.array(widths)
        # Where the drafts stay on the device, their depth is set a step before their width.
        depth_lag = runner.lag + (not runner.shows_drafts)
        self.tracker = DraftTracker(steering.ceiling, self._max_width, depth_lag, runner.lag)
        self._costs = StepCostModel()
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

    def remove(self, req_id: str) -> None:
        self.tracker.requests.pop(req_id, None)

    def depth(self, req_ids: Sequence[str]) -> int | None:
        """A depth below K, where the lookup is expected to give what further passes would.

        The step drafts for `req_ids`. None leaves the choice to `Steering`.
        """
        steering, tracker = self._steering, self.tracker
        if not (req_ids and self.active and steering.is_auto):
            return None
        k, batch, states = steering.num_spec_tokens, len(req_ids), self._states(req_ids)
        width, lookup_tokens = self._best_width(0, states)
        copy_rates = sum(tracker.requests[req_id].copy_rate for req_id in req_ids)
        copying = lookup_tokens >= 1 or copy_rates >= _MIN_COPY_RATE * batch
        if not copying and (lookup_tokens < _MIN_LOOKUP_TOKENS or not k):
            return None
        self._depth_choices += 1
        if self._depth_choices % _FULL_DEPTH_PERIOD == 0:
            return None
        prior = steering.survival() * (1 - tracker.lookup_only.mean(states)[: steering.ceiling])
        accepted = lookup_tokens + np.append(0, tracker.pass_gains.mean(states, prior).cumsum())
        drafter_tokens = self._drafter_tokens()

        def throughput(depth: int) -> float:
            # The tokens that the model adds must be verified too.
            verified = min(max(depth, width + accepted[depth] - lookup_tokens), self._max_width)
            num_tokens = round(batch * (1 + verified))
            shape = StepShape(batch, num_tokens, depth, drafter_tokens if depth else 0)
            return float(1 + accepted[depth]) / self._costs.seconds(shape)

        max_depth = max(k, _MIN_DEPTH_COMPARED)
        depths = [d for d in steering.choices if d <= max_depth and (d or copying)]
        best = max(depths, key=throughput)
        self._spared_steps += best == 0
        return best if best < max(k, 1) else None

    def scheduled(self, depth: int) -> None:
        """Call it for every step, once the depth is final."""
        self._in_flight.append((self._last_depth, depth))
        self._last_depth = depth

    def lengths(self, drafts: Mapping[str, Draft]) -> dict[str, int]:
        """How much of each draft to verify, where the scheduler sees the drafts."""
        if not drafts:
            return {}
        mean, tracker, batch = self._steering.survival(if_drafted=True), self.tracker, len(drafts)
        lengths, survivals = {}, {}
        for req_id, draft in drafts.items():
            request = tracker.requests[req_id]
            request.draft = draft
            model_survival, min_length = self._model_prospects(req_id, draft, mean)
            survivals[req_id] = tracker.observe_draft(request, draft, model_survival)
            tracker.push_state(request, draft.found.length)
            lengths[req_id] = min(min_length, len(survivals[req_id]))
        # Rank the remaining tokens of all drafts by survival, and find how many are worth adding.
        base = batch + sum(survivals[req_id][:n].sum() for req_id, n in lengths.items())
        ranked = -np.sort(-np.concatenate([survivals[req_id][n:] for req_id, n in lengths.items()]))
        shape = StepShape(batch, batch + sum(lengths.values()), self._last_passes)
        seconds = self._costs.seconds_with_drafts(shape, np.arange(len(ranked) + 1))
        tokens = base + np.concatenate([[0], ranked.cumsum()])
        # Time that this step does not take goes to later steps, which give at least the model's
        # throughput. So that is the least that a second is worth.
        rate = max((tokens / seconds).max(), self._model_throughput(batch))
        if count := int(np.argmax(tokens - rate * seconds)):
            for req_id, survival in survivals.items():
                lengths[req_id] += int((survival[lengths[req_id] :] >= ranked[count - 1]).sum())
        return lengths

    def width(self, req_ids: Sequence[str]) -> int:
        """One width for the whole batch, where the last drafts are still on the device."""
        if not (self.active and req_ids):
            return self._last_depth
        return self._best_width(self._last_depth, self._states(req_ids))[0]

    def review(self, step: Step, results: Sequence[VerifiedDraft]) -> StepReview:
        """Grade a finished step, and restate it for `Steering` with only the model's drafts."""
        verified_depth, depth = self._in_flight.popleft()
        passes = self._last_passes = self._passes_run(depth)
        if self._runner.drafts_late:
            passes = depth = verified_depth
        drafts, predicted = self._grade(results, verified_depth)
        lengths, accepted, num_positions = self._gradable(drafts)
        batch = step.num_decode_reqs
        shape = self._last_shape = StepShape(
            batch, batch + sum(step.verified), passes, step.drafter_tokens, step.prompt_tokens
        )
        model_shape = shape._replace(decode_tokens=batch + sum(lengths), passes=depth)
        time_ratio = 1.0
        if model_shape != shape:
            time_ratio = self._costs.seconds(shape) / self._costs.seconds(model_shape)
        return StepReview(
            replace(step, verified=by_position(lengths), accepted=by_position(accepted)),
            StepCorrection(time_ratio, sum(step.accepted), num_positions),
            predicted,
        )

    def observe_time(self, seconds: float) -> None:
        """The time of the step that was last reviewed, or 0 if it is unknown."""
        if seconds > 0:
            self._costs.observe(self._last_shape, seconds)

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

    def _grade(
        self, results: Sequence[VerifiedDraft], depth: int
    ) -> tuple[ModelDrafts, dict[str, tuple[int, int]]]:
        """Also returns `StepReview.predicted`."""
        tracker, model, predicted = self.tracker, ModelDrafts([], [], depth), {}
        period = 1 + (len(results) - 1) // _MAX_LEARNT_PER_STEP
        self._num_reviews += 1
        # Drafts that stayed on the device did not pass through `lengths`, and are first seen here.
        mean = None if self._runner.shows_drafts else self._steering.survival(if_drafted=True)
        for turn, result in enumerate(results, self._num_reviews):
            req_id, num_verified, output = result
            request = tracker.requests.get(req_id)
            if request is None or (draft := request.draft) is None:
                tracker.counts.add("model", num_verified, len(output) - 1)
                model.lengths.append(num_verified)
                model.accepted.append(len(output) - 1)
                continue
            learn, request.draft = turn % period == 0, None
            if mean is not None and learn:
                tracker.observe_draft(request, draft, mean)
            grade = tracker.grade(request, draft, num_verified, output, learn)
            if learn:
                self._learn(result, grade.model_accepted)
            if mean is not None:
                unbroken = common_prefix_length(draft.found.tokens, output) == len(output)
                tracker.push_state(request, draft.found.length + len(output) if unbroken else 0)
            model.lengths.append(grade.model_drafted)
            model.accepted.append(grade.model_accepted)
            if grade.prediction_drafted:
                predicted[req_id] = (grade.prediction_drafted, grade.prediction_accepted)
        return model, predicted

    def _states(self, req_ids: Sequence[str]) -> list[int]:
        return [self.tracker.requests[req_id].states[-1] for req_id in req_ids]

    def _best_width(self, depth: int, states: Sequence[int]) -> tuple[int, float]:
        """The best width for the whole batch, and the accepted tokens for each request at it."""
        survival = self.tracker.lookup_only.mean(states)
        if depth:
            either = np.maximum(survival[:depth], self._steering.survival()[:depth])
            survival = np.maximum(survival, self.tracker.merged.mean(states))
            survival[:depth] = either
        widths, batch = self._widths[self._widths >= depth], len(states)
        accepted = np.append(0, survival.cumsum())[widths]
        seconds = self._costs.seconds_with_drafts(StepShape(batch, batch, depth), batch * widths)
        rates = (1 + accepted) / seconds
        margin = 1 if self._runner.shows_drafts else _WIDENING_MARGIN
        best = int(np.argmax(rates * margin >= rates.max()))
        return int(widths[best]), float(accepted[best])

    def _model_seconds(self, batch: int, depth: int) -> float:
        """The time of a step with only the model's drafts."""
        return self._costs.seconds(StepShape(batch, batch * (1 + depth), depth))

    def _model_throughput(self, batch: int) -> float:
        """Tokens per second with only the model's drafts, at its K."""
        k = self._steering.num_spec_tokens
        tokens = 1 + float(self._steering.survival()[:k].sum())
        return batch * tokens / self._model_seconds(batch, k)

    # The methods below are for a subclass whose drafter does not simply run `depth` passes.

    def _passes_run(self, depth: int) -> int:
        return depth

    def _drafter_tokens(self) -> int:
        """The `Step.drafter_tokens` of the next step, if it drafts."""
        return 0

    def _model_prospects(
        self, req_id: str, draft: Draft, mean: np.ndarray
    ) -> tuple[np.ndarray, int]:
        """The survival of the model's draft, and how many tokens to verify in any case.

        That is all of them, since K was chosen on the assumption that they are verified.
        """
        return mean, len(draft.model)

    def _learn(self, result: VerifiedDraft, model_accepted: int) -> None:
        """Called for each request whose turn it is to be learnt from."""

    def _gradable(self, drafts: ModelDrafts) -> ModelDrafts:
        """What `Steering` may learn from. Called once for each step."""
        return drafts
