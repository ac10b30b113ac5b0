"""One request's lookup, on the host. `kernels.kernel` must give the same drafts on the device.

A search finds the longest match between the end of the context and one of the texts, and drafts the
tokens that follow it there. The candidates come from three places: the *cursor*, which is the last
match if the output has followed it; the positions just after an *anchor*, where a long match broke
off; and each text's hash index.
"""

from collections.abc import Iterator, Sequence

from .draft import (
    CONTEXT,
    MAX_MATCH_LENGTH,
    NO_MATCH,
    PREDICTION,
    SHARED,
    Draft,
    Match,
    common_prefix_length,
)
from .texts import IndexedText, SharedText

# A match of `MIN_COPY_LENGTH` tokens counts as a copy, and leaves an anchor where it breaks off.
# In the `WINDOW` positions after an anchor, one matching token is enough to resume the copy.
WINDOW, MIN_COPY_LENGTH = 64, 6

# Where a match is: its text, the position of the token that follows it, and its length.
_Place = tuple[int, int, int]


class Search:
    def __init__(
        self, prompt: Sequence[int], prediction: Sequence[int], shared: SharedText | None
    ) -> None:
        self.context = IndexedText(prompt)
        self._own = {PREDICTION: IndexedText(prediction)} if prediction else {}
        self._own[CONTEXT] = self.context
        self._texts: dict[int, IndexedText | SharedText] = {**self._own}
        if shared is not None:
            self._texts[SHARED] = shared
        self._cursor: _Place | None = (PREDICTION, 0, 0) if prediction else None
        # For the context and the prediction: the position where the last copy broke off.
        self._anchors: dict[int, int] = {}

    def extend(self, tokens: Sequence[int]) -> None:
        """Append new output, and move the cursor along it."""
        self.context.extend(tokens)
        if self._cursor is None:
            return
        text, position, length = self._cursor
        followed = common_prefix_length(tokens, self._texts[text].after(position, len(tokens)))
        if text != SHARED and length + followed >= MIN_COPY_LENGTH:
            self._anchors[text] = position + followed
        whole = followed == len(tokens)
        self._cursor = (text, position + followed, length + followed) if whole else None

    def draft(self, model: Sequence[int], width: int, override_lengths: Sequence[int]) -> Draft:
        """Join the drafter's draft, `model`, with the lookup's tokens, up to `width` in all.

        A match continues the drafter's draft if the two agree. If they differ, it replaces that
        draft once it reaches its text's override length. Otherwise the drafter's draft is kept, and
        a second search tries to continue it.
        """
        found = self.after((), width)
        agreed = common_prefix_length(model, found.tokens)
        is_long = found.length + agreed >= override_lengths[found.text]
        if found.length and (agreed == len(model) or (agreed < len(found.tokens) and is_long)):
            length = min(found.length + agreed, MAX_MATCH_LENGTH)
            return Draft(model, found, agreed, Match(found.text, length, found.tokens[agreed:]))
        tail = self.after(model, width - len(model)) if 0 < len(model) < width else NO_MATCH
        return Draft(model, found, len(model), tail)

    def after(self, model: Sequence[int], count: int) -> Match:
        """The best match for the context plus `model`. With no `model`, it moves the cursor."""
        end = [*self.context.tokens[-MAX_MATCH_LENGTH:], *model][-MAX_MATCH_LENGTH:]
        if model:
            return self._match(self._best(end, None), count)
        self._cursor = self._best(end, self._cursor)
        return self._match(self._cursor, count)

    def _match(self, place: _Place | None, count: int) -> Match:
        if place is None:
            return NO_MATCH
        text, position, length = place
        tokens = self._texts[text].after(position, count)
        if text == CONTEXT and len(tokens) < count:  # It ran into the end: repeat the cycle.
            tokens = (tokens * count)[:count]
        return Match(text, length, tokens)

    def _best(self, end: Sequence[int], cursor: _Place | None) -> _Place | None:
        """The longest match. The first candidate wins a tie.

        A copy of the prediction counts double, because the same text is often in the prompt too,
        where the match is longer only by the tokens that lead up to it. One that reaches back to
        the prediction's start counts as the longest, since nothing precedes that to be matched.
        """
        best, highest, backwards = None, 0, end[::-1]
        unbeatable = MAX_MATCH_LENGTH * (2 if PREDICTION in self._own else 1)
        for text, position in self._candidates(end, cursor):
            length = common_prefix_length(backwards, self._texts[text].before(position)[::-1])
            score = length
            if text == PREDICTION and length >= MIN_COPY_LENGTH:
                score = 2 * (MAX_MATCH_LENGTH if length == position else length)
            if score > highest:
                best, highest = (text, position, length), score
                if score == unbeatable:
                    break
        return best

    def _candidates(self, end: Sequence[int], cursor: _Place | None) -> Iterator[tuple[int, int]]:
        if cursor is not None:
            yield cursor[:2]
        for text, own in self._own.items():
            if (anchor := self._anchors.get(text)) is not None:
                for position, token in enumerate(own.after(anchor - 1, WINDOW), anchor):
                    if token == end[-1]:
                        yield text, position
        for text, indexed in self._texts.items():
            for position in indexed.candidates(end):
                if position:
                    yield text, position
