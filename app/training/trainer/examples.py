"""The examples of a run. SQLite finds the duplicates, and keeps the examples out of memory."""

import hashlib
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

_SCHEMA = """
CREATE TABLE IF NOT EXISTS examples (
    digest BLOB UNIQUE, conversation INTEGER, request INTEGER,
    prompt_length INTEGER, length INTEGER, tokens BLOB);
CREATE TABLE IF NOT EXISTS held_out (conversation INTEGER PRIMARY KEY);
"""
_SIDE = "(conversation IN held_out) = :held_out AND prompt_length + 1 < :max_length"


@dataclass(frozen=True)
class Example:
    """A prompt, and the target's answer after it."""

    tokens: NDArray[np.int64]
    prompt_length: int

    def count_accepted(self, drafts: NDArray[np.int64]) -> NDArray[np.int64]:
        """Count the drafts that an engine would make, and then those accepted at each position.

        Row `t` of `drafts` is the draft that follows token `t`. An engine drafts only where a step
        begins: after a rejection, or after a fully accepted draft. Those tokens are harder than
        the rest, so a mean over all rows would be too high. A draft is compared with the answer
        itself, so a token outside the draft vocabulary is a rejection, and a sampled answer accepts
        with the target's probability, as it does in vLLM.
        """
        counts = np.zeros(1 + drafts.shape[1], np.int64)
        last = self.prompt_length  # The answer's first token comes from prefill.
        while last + 1 < len(self.tokens):
            following = self.tokens[last + 1 : last + len(counts)]
            accepted = int(np.cumprod(drafts[last, : len(following)] == following).sum())
            counts[: 1 + accepted] += 1
            last += 1 + accepted
        return counts


@dataclass(frozen=True)
class Size:
    examples: int
    conversations: int
    tokens: int
    answer_tokens: int


class Examples:
    def __init__(self, path: Path, max_length: int) -> None:
        """An example is cut at `max_length`, and left out if its answer then has no room."""
        self.db = sqlite3.connect(path)
        self.db.executescript(_SCHEMA)
        self._max_length = max_length

    def add(
        self, conversation: int, request: int, prompt: Sequence[int], answer: Sequence[int]
    ) -> bool:
        """Return whether the example is new."""
        tokens = np.array([*prompt, *answer], "<u4")
        digest = hashlib.sha256(tokens.tobytes()).digest()
        row = digest, conversation, request, len(prompt), len(tokens), tokens.tobytes()
        added = self.db.execute("INSERT OR IGNORE INTO examples VALUES (?, ?, ?, ?, ?, ?)", row)
        return added.rowcount > 0

    def get(self, number: int) -> Example:
        query = "SELECT tokens, prompt_length FROM examples WHERE rowid = ?"
        tokens, prompt_length = self.db.execute(query, [number]).fetchone()
        cut = np.frombuffer(tokens, "<u4")[: self._max_length]
        return Example(cut.astype(np.int64), prompt_length)

    def lengths(self, held_out: bool) -> dict[int, int]:
        """Each example's length, by its number. The order by conversation is a random one."""
        columns = "rowid, min(length, :max_length)"
        return dict(self._select(columns, held_out, "ORDER BY conversation, request"))

    def training(self) -> Iterator[Example]:
        return map(self.get, self.lengths(held_out=False))

    def size(self, held_out: bool) -> Size:
        tokens = "total(min(length, :max_length))"
        columns = (
            f"count(), count(DISTINCT conversation), {tokens}, {tokens} - total(prompt_length)"
        )
        return Size(*map(int, self._select(columns, held_out).fetchone()))

    def over_max_length(self) -> tuple[int, int]:
        """Count the examples that are cut, and those that are left out."""
        query = "SELECT count(), total(prompt_length + 1 >= ?1) FROM examples WHERE length > ?1"
        over, left_out = map(int, self.db.execute(query, [self._max_length]).fetchone())
        return over - left_out, left_out

    def _select(self, columns: str, held_out: bool, order: str = "") -> sqlite3.Cursor:
        values = {"held_out": held_out, "max_length": self._max_length}
        return self.db.execute(f"SELECT {columns} FROM examples WHERE {_SIDE} {order}", values)
