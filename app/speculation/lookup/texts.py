"""Token sequences with a hash index, so that a lookup takes the same time at any length.

An index maps an n-gram to the latest position that follows it. It has a fixed size, and an entry
may be another n-gram's, so every candidate is compared with the context before it is used.
`kernels.indexing` keeps the same index on the device.
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from .draft import MAX_MATCH_LENGTH

NGRAM_SIZES = (2, 4, 8)
MULTIPLIER, HASH_MASK, FOLD = 1103515245, 0x7FFFFFFF, 15
# The index of a request's context has this many entries, and so has that of its prediction.
SLOTS = 1 << 16
SHARED_TOKENS, SHARED_SLOTS = 1 << 19, 1 << 21
# This token stands before and after each shared answer, so that no match runs across two.
SEPARATOR = -1
# Up to this many positions, a loop is faster than numpy.
_MAX_LOOPED = 12

_Tokens = TypeVar("_Tokens", int, np.ndarray)


def _hashes(backwards: Sequence[_Tokens], seed: int, slots: int) -> Iterator[_Tokens]:
    """The slot for each size of n-gram, from its tokens in reverse. Arrays hash many at once."""
    value: Any = seed & HASH_MASK
    for count, token in enumerate(backwards, 1):
        value = ((value + token + 1) * MULTIPLIER) & HASH_MASK
        if count in NGRAM_SIZES:
            yield (value ^ (value >> FOLD)) & (slots - 1)


def _add_to_index(
    index: np.ndarray, tokens: Sequence[int], first: int, offset: int, seed: int
) -> None:
    """Index the positions of `tokens` from `first` on. An entry is the position plus `offset`."""
    longest = NGRAM_SIZES[-1]
    bulk = len(tokens) if len(tokens) - first <= _MAX_LOOPED else max(first, longest)
    for position in range(first, bulk):
        before = tokens[max(0, position - longest) : position]
        for slot in _hashes(before[::-1], seed, len(index)):
            index[slot] = position + offset
    if bulk < len(tokens):
        array = np.array(tokens[bulk - longest :], np.int64)
        columns = [array[longest - back : -back] for back in range(1, longest + 1)]
        positions = np.arange(bulk + offset, len(tokens) + offset, dtype=index.dtype)
        for slots in _hashes(columns, seed, len(index)):
            np.maximum.at(index, slots, positions)


def _candidates(index: np.ndarray, end: Sequence[int], seed: int) -> list[int]:
    """The indexed position for each n-gram size, longest first. 0 is an empty entry."""
    slots = _hashes(end[: -NGRAM_SIZES[-1] - 1 : -1], seed, len(index))
    return [int(index[slot]) for slot in slots][::-1]


class IndexedText:
    """A request's context, or its prediction."""

    def __init__(self, tokens: Sequence[int] = ()) -> None:
        self.tokens: list[int] = []
        self._index = np.zeros(SLOTS, np.int32)
        self.extend(tokens)

    def extend(self, tokens: Sequence[int]) -> None:
        first = len(self.tokens)
        self.tokens += tokens
        _add_to_index(self._index, self.tokens, first, 0, 0)

    def candidates(self, end: Sequence[int]) -> list[int]:
        return _candidates(self._index, end, 0)

    def before(self, position: int) -> Sequence[int]:
        """The tokens before `position`, or none if no token follows them to be drafted."""
        if position >= len(self.tokens):
            return ()
        return self.tokens[max(0, position - MAX_MATCH_LENGTH) : position]

    def after(self, position: int, count: int) -> list[int]:
        return self.tokens[position : position + count]


class AnswerRing:
    """A ring buffer of finished answers. A position counts all tokens that were ever written."""

    def __init__(self, size: int = SHARED_TOKENS, slots: int = SHARED_SLOTS) -> None:
        self.tokens = np.full(size, SEPARATOR, np.int32)
        self.scopes = np.zeros(size, np.int64)
        self.index = np.zeros(slots, np.int64)
        self.written = 1

    def add(self, answer: Sequence[int], scope: int) -> None:
        # One answer may not push out all the others.
        answer = answer[: len(self.tokens) // 8]
        positions = np.arange(self.written, self.written + len(answer) + 1) % len(self.tokens)
        self.tokens[positions], self.scopes[positions] = [*answer, SEPARATOR], scope
        _add_to_index(self.index, answer, 0, self.written, scope)
        self.written += len(answer) + 1


class SharedText:
    """The answers that one scope may see."""

    def __init__(self, answers: AnswerRing, scope: int) -> None:
        self._answers, self._scope = answers, scope

    def candidates(self, end: Sequence[int]) -> list[int]:
        return _candidates(self._answers.index, end, self._scope)

    def before(self, position: int) -> Sequence[int]:
        if not self.after(position, 1):
            return ()
        return self._read(position - MAX_MATCH_LENGTH, position)

    def after(self, position: int, count: int) -> list[int]:
        answers, size = self._answers, len(self._answers.tokens)
        kept = answers.written - size + MAX_MATCH_LENGTH <= position < answers.written
        if not kept or answers.scopes[position % size] != self._scope:
            return []
        tokens = [*self._read(position, position + count), SEPARATOR]
        return tokens[: tokens.index(SEPARATOR)]

    def _read(self, start: int, end: int) -> list[int]:
        tokens: list[int] = self._answers.tokens.take(range(start, end), mode="wrap").tolist()
        return tokens
