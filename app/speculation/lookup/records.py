"""A step's drafts as the V2 worker's kernel writes them: a row of integers for each request."""

from collections.abc import Container, Sequence
from itertools import count

import numpy as np

from .draft import Draft, Match, common_prefix_length

# The first columns of a row. `MADE` is 0 for a request with no draft, such as one in prefill.
# `DEPTH` is the length of the model's draft, and `AGREED` how far `Draft.found` equals that.
MADE, DEPTH, AGREED, NUM_KEPT = range(4)
FOUND_TEXT, FOUND_LENGTH, FOUND_COUNT, TAIL_TEXT, TAIL_LENGTH, TAIL_COUNT = range(4, 10)
# From here on come the merged draft, `Draft.found` and the model's draft. Each takes as many
# columns as the widest draft has tokens.
TOKENS = 10


def record_size(width: int) -> int:
    return TOKENS + 3 * width


def rows_of(drafts: Sequence[Draft | None], width: int) -> np.ndarray:
    """What the kernel writes for these drafts."""
    rows = np.zeros((len(drafts), record_size(width)), np.int32)
    for row, draft in zip(rows, drafts, strict=True):
        if draft is None:
            continue
        agreed = common_prefix_length(draft.model, draft.found.tokens)
        found, tail = ((m.text, m.length, len(m.tokens)) for m in (draft.found, draft.tail))
        row[:TOKENS] = 1, len(draft.model), agreed, draft.num_kept, *found, *tail
        for part, tokens in enumerate((draft.tokens, draft.found.tokens, draft.model)):
            row[TOKENS + part * width :][: len(tokens)] = tokens
    return rows


def draft_of(row: np.ndarray) -> Draft | None:
    record = row.tolist()
    if not record[MADE]:
        return None
    width = (len(record) - TOKENS) // 3
    tail_at, found_at, model_at = TOKENS + record[NUM_KEPT], TOKENS + width, TOKENS + 2 * width
    found = record[found_at : found_at + record[FOUND_COUNT]]
    tail = record[tail_at : tail_at + record[TAIL_COUNT]]
    return Draft(
        record[model_at : model_at + record[DEPTH]],
        Match(record[FOUND_TEXT], record[FOUND_LENGTH], found),
        record[NUM_KEPT],
        Match(record[TAIL_TEXT], record[TAIL_LENGTH], tail),
    )


class PendingRecords:
    """The rows of the drafts that have been made, until a step verifies them."""

    def __init__(self, width: int, alive: Container[str]) -> None:
        """`alive` has the ids of the requests that have not finished."""
        self._alive, self._no_draft = alive, np.zeros((1, record_size(width)), np.int32)
        self._req_ids: Sequence[str] = ()
        self._rows = self._no_draft[:0]

    def add(self, req_ids: Sequence[str], rows: np.ndarray) -> None:
        """A request's new row replaces any that it has."""
        if self._req_ids:
            req_ids, rows = [*self._req_ids, *req_ids], np.concatenate([self._rows, rows])
        self._req_ids, self._rows = req_ids, rows

    def take(self, req_ids: Sequence[str]) -> np.ndarray:
        """A row for each of these requests. One that sat the step out keeps its row for later."""
        rows = self._rows
        if req_ids == self._req_ids:
            self._req_ids, self._rows = (), self._no_draft[:0]
            return rows
        places = dict(zip(self._req_ids, count()))
        taken = [places.pop(req_id, -1) for req_id in req_ids]
        self._req_ids = [req_id for req_id in places if req_id in self._alive]
        self._rows = rows[[places[req_id] for req_id in self._req_ids]]
        ordered: np.ndarray = np.concatenate([rows, self._no_draft])[taken]
        return ordered
