"""Follow each request's draft until it is verified, and learn from the result."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from ..draft import PREDICTION, Draft, common_prefix_length
from ..texts import NGRAM_SIZES
from .forecast import PassGains, SurvivalForecast, state_of
from .match_acceptance import MatchAcceptance, copy_level, length_bucket

SOURCES = ("model", "lookup", "prediction")
# For each output token.
_COPY_RATE_DECAY = 0.93
_INITIAL_COPY_RATE, _INITIAL_COPY_RATE_WITH_PREDICTION = 0.2, 0.45


@dataclass(slots=True)
class TrackedRequest:
    copy_rate: float
    # The latest states, back to the one that was known when the next draft's depth was set.
    states: deque[int]
    draft: Draft | None = None
    # The state that was known when the depth of `draft` was set.
    state_at_depth: int = 0


@dataclass
class SourceCounts:
    drafted: dict[str, int] = field(default_factory=lambda: dict.fromkeys(SOURCES, 0))
    accepted: dict[str, int] = field(default_factory=lambda: dict.fromkeys(SOURCES, 0))

    def add(self, source: str, drafted: int, accepted: int) -> None:
        self.drafted[source] += drafted
        self.accepted[source] += accepted


class DraftTracker:
    """A lag is how many drafts old the last known one is when a depth, or a width, is set."""

    def __init__(self, depth: int, width: int, depth_lag: int, width_lag: int) -> None:
        self.acceptance = MatchAcceptance(width)
        # Forecasts of the lookup alone, and of whole drafts in steps where the model drafted too.
        self.lookup_only, self.merged = SurvivalForecast(width), SurvivalForecast(width)
        self.pass_gains, self.counts = PassGains(depth), SourceCounts()
        self.requests: dict[str, TrackedRequest] = {}
        self._depth_lag, self._width_lag = depth_lag, width_lag

    def add(self, req_id: str, has_prediction: bool) -> None:
        rate = _INITIAL_COPY_RATE_WITH_PREDICTION if has_prediction else _INITIAL_COPY_RATE
        states = [state_of(copy_level(rate), 0)] * self._depth_lag
        self.requests[req_id] = TrackedRequest(rate, deque(states, self._depth_lag))

    def observe_draft(
        self, request: TrackedRequest, draft: Draft, model_survival: Sequence[float]
    ) -> list[float]:
        """Teach the forecasts this draft's survival by position, and return it."""
        level = copy_level(request.copy_rate)
        found = self.acceptance.survival(draft.found, level)
        request.state_at_depth, state = request.states[0], request.states[-self._width_lag]
        self.lookup_only.observe(state, found)
        if not draft.model:
            return found
        # Where model and lookup agree, a token is at least as likely as either says.
        agreed = min(draft.num_kept, common_prefix_length(draft.model, draft.found.tokens))
        survival = [*map(max, model_survival, found[:agreed])]
        survival += model_survival[agreed : draft.num_kept]
        reached = survival[-1] if survival else 1
        survival += [share * reached for share in self.acceptance.survival(draft.tail, level)]
        self.merged.observe(state, survival)
        return survival

    def push_state(self, request: TrackedRequest, match_length: int) -> None:
        request.states.append(state_of(copy_level(request.copy_rate), length_bucket(match_length)))

    def follow(
        self, request: TrackedRequest, draft: Draft, output: Sequence[int], learn: bool
    ) -> int:
        """A step verified the draft and gave `output`. Returns how much of it the lookup knew."""
        lookup_hits = common_prefix_length(draft.found.tokens, output)
        hits = common_prefix_length(draft.tokens, output)
        if learn:
            self.acceptance.observe(draft, copy_level(request.copy_rate), output, lookup_hits)
            if draft.model:
                gains = _pass_gains(draft, hits, lookup_hits)
                self.pass_gains.observe(request.state_at_depth, gains)
        # The model's tokens count as copied too, as far as they are part of the tail's match.
        kept = draft.num_kept
        tail_hits = hits - max(0, kept - draft.tail.length + 1) if hits > kept else 0
        copied, decay = max(lookup_hits, tail_hits) / len(output), _COPY_RATE_DECAY ** len(output)
        request.copy_rate = request.copy_rate * decay + copied * (1 - decay)
        return lookup_hits

    def count(self, draft: Draft, num_verified: int, num_accepted: int) -> tuple[int, int]:
        """Add a verified draft to `counts`. Returns the prediction's share of the two numbers."""
        # A token that the model and the prediction both have is the prediction's, as in `usage`.
        agreed = 0
        if draft.found.text == PREDICTION:
            agreed = min(draft.num_kept, common_prefix_length(draft.model, draft.found.tokens))
        parts = (
            ("prediction", agreed),
            ("model", draft.num_kept - agreed),
            ("prediction" if draft.tail.text == PREDICTION else "lookup", len(draft.tail.tokens)),
        )
        prediction_drafted = prediction_accepted = 0
        for source, length in parts:
            if drafted := min(length, num_verified):
                accepted = min(drafted, num_accepted)
                self.counts.add(source, drafted, accepted)
                num_verified, num_accepted = num_verified - drafted, num_accepted - accepted
                if source == "prediction":
                    prediction_drafted += drafted
                    prediction_accepted += accepted
        return prediction_drafted, prediction_accepted


def _pass_gains(draft: Draft, hits: int, lookup_hits: int) -> list[int]:
    """For each pass, how many more tokens were right than if the drafter had ended before it."""
    depth, agreed = len(draft.model), common_prefix_length(draft.model, draft.found.tokens)
    if draft.num_kept <= agreed:  # The lookup alone would have given this draft.
        return [0] * depth
    # From this depth on, the tail's match would have been found, and have given the same draft.
    enough = min(depth, depth - draft.tail.length + NGRAM_SIZES[0])
    hits_by_depth = [
        lookup_hits if passes <= agreed else hits if passes >= enough else min(hits, passes)
        for passes in range(depth + 1)
    ]
    return [more - fewer for fewer, more in pairwise(hits_by_depth)]
