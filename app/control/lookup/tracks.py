"""Each request's draft, from when it is known until it is verified, and what that teaches."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .draft import PREDICTION, Draft, common_start
from .outlook import Gains, Outlook, state_of
from .rates import Rates, band, habit
from .texts import ORDERS

SOURCES = ("model", "lookup", "prediction")
# How much of a request's habit is left after one token, and where it starts.
_MEMORY = 0.93
_FIRST_SHARE, _FIRST_SHARE_PREDICTED = 0.2, 0.45


class Grade(NamedTuple):
    # The model's own draft: its length, and how much of it would have been accepted.
    model_drafted: int
    model_accepted: int
    prediction_drafted: int
    prediction_accepted: int


@dataclass(slots=True)
class Track:
    share: float
    # The latest states, back to the one that was known when the next draft's depth was set.
    states: deque[int]
    draft: Draft | None = None
    # The state in which that draft's depth was set.
    planned: int = 0
    # The drafter's probability for each token of its draft, in tenths, if it tells.
    tenths: Sequence[int] = ()


@dataclass
class Tally:
    drafted: dict[str, int] = field(default_factory=lambda: dict.fromkeys(SOURCES, 0))
    accepted: dict[str, int] = field(default_factory=lambda: dict.fromkeys(SOURCES, 0))

    def add(self, source: str, drafted: int, accepted: int) -> None:
        self.drafted[source] += drafted
        self.accepted[source] += accepted


class Tracks:
    """A lag counts the drafts from the last one that is known to the one that is planned."""

    def __init__(self, depth: int, width: int, depth_lag: int, width_lag: int) -> None:
        self.rates = Rates(width)
        # Of the lookup alone, and of whole drafts in steps where the model drafted too.
        self.alone, self.joined = Outlook(width), Outlook(width)
        self.gains, self.tally = Gains(depth), Tally()
        self.by_name: dict[str, Track] = {}
        self._depth_lag, self._width_lag = depth_lag, width_lag

    def add(self, name: str, predicted: bool) -> None:
        share = _FIRST_SHARE_PREDICTED if predicted else _FIRST_SHARE
        states = [state_of(habit(share), 0)] * self._depth_lag
        self.by_name[name] = Track(share, deque(states, self._depth_lag))

    def survival(self, track: Track, draft: Draft, usual: np.ndarray) -> np.ndarray:
        """By position, of the whole draft. `usual` is that of the model's drafts."""
        found = self.rates.survival(draft.found, habit(track.share))
        track.planned, state = track.states[0], track.states[-self._width_lag]
        self.alone.observe(state, found)
        if not draft.model:
            return found
        own = usual[: draft.own]
        if track.tenths:
            own = np.cumprod([self.rates.confident.values[n] for n in track.tenths[: draft.own]])
        # Where the two agree, a token is at least as likely as either says.
        agreed = min(draft.own, common_start(draft.model, draft.found.tokens))
        own = np.concatenate([np.maximum(own[:agreed], found[:agreed]), own[agreed:]])
        tail = self.rates.survival(draft.tail, habit(track.share))
        survival: np.ndarray = np.concatenate([own, tail * own[-1] if draft.own else tail])
        self.joined.observe(state, survival)
        return survival

    def note(self, track: Track, match_length: int) -> None:
        track.states.append(state_of(habit(track.share), band(match_length)))

    def grade(
        self, track: Track, draft: Draft, verified: int, given: Sequence[int], learn: bool
    ) -> Grade:
        """The step verified so many tokens of the draft, and gave these."""
        followed, right = common_start(draft.found.tokens, given), common_start(draft.model, given)
        whole = common_start(draft.tokens, given)
        if learn:
            self.rates.observe(draft, habit(track.share), given, followed)
            self.rates.observe_confidences(track.tenths, right, len(given))
            if draft.model:
                self.gains.observe(track.planned, _gains(draft, whole, followed))
        # Tokens that the model drafted are copied too, if they lead into the tail's match.
        joined = whole - max(0, draft.own - draft.tail.length + 1) if whole > draft.own else 0
        copied, left = max(followed, joined) / len(given), _MEMORY ** len(given)
        track.share = track.share * left + copied * (1 - left)

        # What the model and the prediction both have is the prediction's, as its usage must say.
        predicted = 0
        if draft.found.text == PREDICTION:
            predicted = min(draft.own, common_start(draft.model, draft.found.tokens))
        parts = (
            ("prediction", predicted),
            ("model", draft.own - predicted),
            ("prediction" if draft.tail.text == PREDICTION else "lookup", len(draft.tail.tokens)),
        )
        accepted, used, kept = len(given) - 1, 0, 0
        for source, length in parts:
            if drafted := min(length, verified):
                passed = min(drafted, accepted)
                self.tally.add(source, drafted, passed)
                verified, accepted = verified - drafted, accepted - passed
                if source == "prediction":
                    used, kept = used + drafted, kept + passed
        return Grade(len(draft.model), right, used, kept)


def _gains(draft: Draft, whole: int, followed: int) -> list[int]:
    """For each pass, how many more tokens were right than if the drafter had ended before it."""
    depth, agreed = len(draft.model), common_start(draft.model, draft.found.tokens)
    if draft.own <= agreed:  # The draft is the lookup's.
        return [0] * depth
    # From this depth on, the tail's match would have been found, and have given the same draft.
    enough = min(depth, depth - draft.tail.length + ORDERS[0])
    right = [
        followed if passes <= agreed else whole if passes >= enough else min(whole, passes)
        for passes in range(depth + 1)
    ]
    return [more - fewer for fewer, more in pairwise(right)]
