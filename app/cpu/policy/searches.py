"""The lookup's searches for all running requests, which the scheduler runs on the V1 runner."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ...speculation.lookup.draft import Draft, Match
from ...speculation.lookup.search import Search
from ...speculation.lookup.texts import AnswerRing, SharedText


class DraftLimits(NamedTuple):
    """Where a looked-up draft must end."""

    max_tokens: int
    # The target gives a stop token without a draft, so one is never drafted.
    stop_token_ids: Collection[int]


class Searches:
    def __init__(self, max_width: int, vocab_size: int, shared: bool) -> None:
        self._max_width, self._vocab_size = max_width, vocab_size
        self._answers = AnswerRing() if shared else None
        self.by_req_id: dict[str, Search] = {}

    def start(
        self, req_id: str, prompt: Sequence[int], prediction: Sequence[int], scope: int
    ) -> None:
        """A request can copy from the answers of its own scope, unless that is 0."""
        shared = SharedText(self._answers, scope) if self._answers and scope else None
        self.by_req_id[req_id] = Search(prompt, prediction, shared)

    def draft(
        self,
        req_id: str,
        context: Sequence[int],
        model: Sequence[int],
        override_lengths: Sequence[int],
        limits: DraftLimits,
    ) -> Draft:
        search = self.by_req_id[req_id]
        search.extend(context[len(search.context.tokens) :])
        draft = search.draft(model, self._max_width, override_lengths)
        found = self._truncate(draft.found, limits.max_tokens, limits.stop_token_ids)
        tail = self._truncate(
            draft.tail, max(0, limits.max_tokens - draft.num_kept), limits.stop_token_ids
        )
        return Draft(model, found, draft.num_kept, tail)

    def finish(self, req_id: str, answer: Sequence[int], scope: int) -> None:
        self.by_req_id.pop(req_id, None)
        if self._answers and scope and answer:
            self._answers.add(answer, scope)

    def _truncate(self, match: Match, max_tokens: int, stop_token_ids: Collection[int]) -> Match:
        # A prompt may hold a placeholder for an image that has no embedding.
        for count, token in enumerate(match.tokens):
            if count >= max_tokens or token in stop_token_ids or token >= self._vocab_size:
                return match._replace(tokens=match.tokens[:count])
        return match
