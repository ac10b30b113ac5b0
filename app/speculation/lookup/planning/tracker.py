"""Follows each request's draft until it is verified, and learns from the result."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from ..draft import Draft, common_prefix_length
from ..texts import NGRAM_SIZES
from .forecast import PassGains, SurvivalForecast, state_of
from .grading import SourceCounts
from .match_acceptance import MatchAcceptance, copy_level

# A copy rate decays by this factor with each output token.
_COPY_RATE_DECAY = 0.93
_INITIAL_COPY_RATE, _INITIAL_COPY_RATE_WITH_PREDICTION = 0.2, 0.45


@dataclass(slots=True)
class TrackedRequest:
    # The share of its recent output that the lookup predicted.
    copy_rate: float
    # Its latest states, back to the one that was known when the K of its next draft was set.
    states: deque[int]
    # The state that was known when the K of its last observed draft was set.
    state_at_k: int = 0

    def push_state(self, match_length: int) -> None:
        self.states.append(state_of(self.copy_rate, match_length))


class DraftTracker:
    """A forecast learns each draft under the stale state that its K or width was chosen from."""

    def __init__(self, max_k: int, max_width: int, k_staleness: int, width_staleness: int) -> None:
        self.acceptance = MatchAcceptance(max_width)
        # One forecasts the lookup alone, and the other whole drafts in steps that ran the drafter.
        self.lookup_only, self.merged = SurvivalForecast(max_width), SurvivalForecast(max_width)
        self.pass_gains, self.counts = PassGains(max_k), SourceCounts()
        self.requests: dict[str, TrackedRequest] = {}
        self._k_staleness, self._width_staleness = k_staleness, width_staleness

    def add(self, req_id: str, has_prediction: bool) -> None:
        rate = _INITIAL_COPY_RATE_WITH_PREDICTION if has_prediction else _INITIAL_COPY_RATE
        states = [state_of(rate, 0)] * self._k_staleness
        self.requests[req_id] = TrackedRequest(rate, deque(states, len(states)))

    def observe_draft(
        self, request: TrackedRequest, draft: Draft, model_survival: Sequence[float]
    ) -> list[float]:
        """Estimate this draft's survival, teach it to the forecasts, and return it."""
        level = copy_level(request.copy_rate)
        found = self.acceptance.survival(draft.found, level)
        request.state_at_k, state = request.states[0], request.states[-self._width_staleness]
        self.lookup_only.observe(state, found)
        if not draft.model:
            return found
        # Where the drafter and the lookup agree, a token is at least as likely as either says.
        agreed = min(draft.num_kept, draft.num_agreed)
        survival = [*map(max, model_survival, found[:agreed])]
        survival += model_survival[agreed : draft.num_kept]
        reached = survival[-1] if survival else 1
        survival += [share * reached for share in self.acceptance.survival(draft.tail, level)]
        self.merged.observe(state, survival)
        return survival

    def observe_output(
        self, request: TrackedRequest, draft: Draft, output: Sequence[int], learn: bool
    ) -> int:
        """Update the request's copy rate, and with `learn` the rates that all requests share.

        A step verified `draft` and gave `output`. Return how much of that the lookup predicted.
        """
        lookup_hits = common_prefix_length(draft.found.tokens, output)
        hits = common_prefix_length(draft.tokens, output)
        if learn:
            self.acceptance.observe(draft, copy_level(request.copy_rate), output, lookup_hits)
            if draft.model:
                self.pass_gains.observe(request.state_at_k, _pass_gains(draft, hits, lookup_hits))
        # The drafter's tokens count as copied too, as far as they are part of the tail's match.
        kept = draft.num_kept
        tail_hits = hits - max(0, kept - draft.tail.length + 1) if hits > kept else 0
        copied, decay = max(lookup_hits, tail_hits) / len(output), _COPY_RATE_DECAY ** len(output)
        request.copy_rate = request.copy_rate * decay + copied * (1 - decay)
        return lookup_hits


def _pass_gains(draft: Draft, hits: int, lookup_hits: int) -> list[int]:
    """For each pass, how many more tokens were right than if the drafter had ended before it."""
    k, agreed = len(draft.model), draft.num_agreed
    if draft.num_kept <= agreed:  # The lookup alone would have given this draft.
        return [0] * k
    # With this many passes, the tail's match would have been found, and have given the same draft.
    enough = min(k, k - draft.tail.length + NGRAM_SIZES[0])
    hits_by_k = [
        lookup_hits if passes <= agreed else hits if passes >= enough else min(hits, passes)
        for passes in range(k + 1)
    ]
    return [more - fewer for fewer, more in pairwise(hits_by_k)]
