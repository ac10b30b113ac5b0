"""How often looked-up tokens are accepted, and a draft model's at each confidence.

A draft token is accepted exactly when it equals the token that the target then gives. So a lookup
is graded from the output, whether or not it was verified.
"""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from .draft import LONGEST_MATCH, TEXTS, Draft, Match, common_start

# Matches of these lengths and up are learnt together.
_LENGTHS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, LONGEST_MATCH)
BANDS = len(_LENGTHS)
# A request's habit is the share of its recent tokens that the lookup foresaw: one that copies goes
# on after a short match far more often than one that chats. These are the bounds between three.
_HABITS = (0.3, 0.6)
HABITS = len(_HABITS) + 1
# Until there is evidence: the odds that a match goes on, for each token of its length, by habit.
_FIRST_ODDS = (0.2, 0.5, 1.1)
# In tokens: what that guess is worth, and the most that old evidence is.
_FIRST_WEIGHT, _MAX_WEIGHT = 12, 400
_FIRST_OVERRULING, NEVER = 8, 1 << 16
FIRST_OVERRULES = (_FIRST_OVERRULING,) * len(TEXTS)
CONFIDENCES = 10


def band(length: int) -> int:
    return bisect_right(_LENGTHS, length) - 1


def habit(share: float) -> int:
    return bisect_right(_HABITS, share)


class Means:
    """Running means of outcomes, which start at a guess and forget slowly."""

    def __init__(self, guesses: Sequence[float]) -> None:
        self.values = list(guesses)
        self._weights = [_FIRST_WEIGHT] * len(guesses)

    def observe(self, index: int, outcome: float) -> None:
        weight = self._weights[index] = min(self._weights[index] + 1, _MAX_WEIGHT)
        self.values[index] += (outcome - self.values[index]) / weight


class Rates:
    def __init__(self, width: int) -> None:
        self._bands = [band(length) for length in range(LONGEST_MATCH + width + 1)]
        # By text and habit, and then by band: the chance that a match goes on for one more token.
        self._going_on = [
            [Means([1 - 1 / (1 + odds * n) for n in _LENGTHS]) for odds in _FIRST_ODDS]
            for _ in TEXTS
        ]
        self._chances: dict[tuple[int, int], np.ndarray] = {}
        # By text and band: where the two differ, the lookup's wins less the model's.
        self._leads = [
            Means([0.1 if length >= _FIRST_OVERRULING else -0.1 for length in _LENGTHS])
            for _ in TEXTS
        ]
        self.overrules = list(FIRST_OVERRULES)
        # By the drafter's own probability for a token, in tenths.
        self.confident = Means([(tenth + 1) / (CONFIDENCES + 0.5) for tenth in range(CONFIDENCES)])

    def survival(self, match: Match, habit: int) -> np.ndarray:
        """For each of its tokens, the chance that it is accepted, with all before it."""
        if (chances := self._chances.get((match.text, habit))) is None:
            values = self._going_on[match.text][habit].values
            chances = self._chances[match.text, habit] = np.array(values)[self._bands]
        return chances[match.length : match.length + len(match.tokens)].cumprod()

    def lengths_with(self, chance: float, habit: int) -> list[int]:
        """By text, the length from which a match goes on with that chance."""
        return [
            next(
                (n for n, p in zip(_LENGTHS, by[habit].values, strict=True) if n and p >= chance),
                NEVER,
            )
            for by in self._going_on
        ]

    def observe(self, draft: Draft, habit: int, given: Sequence[int], followed: int) -> None:
        """The lookup foresaw the first `followed` of the tokens that the step gave."""
        found = draft.found
        graded = min(followed + 1, len(given), len(found.tokens))
        if not graded:
            return
        for position in range(graded):
            index = self._bands[found.length + position]
            self._going_on[found.text][habit].observe(index, position < followed)
        self._chances.pop((found.text, habit), None)
        agreed = common_start(draft.model, found.tokens)
        if agreed < min(graded, len(draft.model)):
            lead = (agreed < followed) - (given[agreed] == draft.model[agreed])
            self._leads[found.text].observe(self._bands[found.length + agreed], lead)
            self.overrules[found.text] = _overruling(self._leads[found.text].values)

    def observe_confidences(self, tenths: Sequence[int], accepted: int, given: int) -> None:
        for position, tenth in enumerate(tenths[: min(accepted + 1, given)]):
            self.confident.observe(tenth, position < accepted)


def _overruling(leads: Sequence[float]) -> int:
    """The length from which on the lookup has won most."""
    least, most, total = NEVER, 0.0, 0.0
    for length, lead in zip(_LENGTHS[:0:-1], leads[:0:-1], strict=True):
        total += lead
        if total > most:
            least, most = length, total
    return least
