"""The lookups of all running requests, on the host."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from .draft import Draft, Match
from .search import Search
from .texts import Answers, SharedText


class Limits(NamedTuple):
    """Where a looked-up draft must end."""

    # The tokens that the answer still has room for.
    room: int
    # Those that end the answer. The target gives such a token without a draft.
    stops: Collection[int]


class Searches:
    def __init__(self, width: int, vocabulary: int, shared: bool) -> None:
        self._width, self._vocabulary = width, vocabulary
        self._answers = Answers() if shared else None
        self.by_name: dict[str, Search] = {}

    def start(
        self, name: str, prompt: Sequence[int], prediction: Sequence[int], scope: int
    ) -> None:
        """Scope 0 sees no answers."""
        shared = SharedText(self._answers, scope) if self._answers and scope else None
        self.by_name[name] = Search(prompt, prediction, shared)

    def draft(
        self,
        name: str,
        context: Sequence[int],
        model: Sequence[int],
        overrules: Sequence[int],
        limits: Limits,
    ) -> Draft:
        search = self.by_name[name]
        search.extend(context[len(search.context.tokens) :])
        draft = search.draft(model, self._width, overrules)
        found = self._cut(draft.found, limits.room, limits.stops)
        tail = self._cut(draft.tail, max(0, limits.room - draft.own), limits.stops)
        return Draft(model, found, draft.own, tail)

    def finish(self, name: str, answer: Sequence[int], scope: int) -> None:
        self.by_name.pop(name, None)
        if self._answers and scope and answer:
            self._answers.add(answer, scope)

    def _cut(self, match: Match, room: int, stops: Collection[int]) -> Match:
        # A prompt may hold a placeholder for an image that has no embedding.
        for count, token in enumerate(match.tokens):
            if count >= room or token in stops or token >= self._vocabulary:
                return match._replace(tokens=match.tokens[:count])
        return match
