"""A step's drafts as the V2 worker's kernel writes them: a row of integers for each request."""

from collections.abc import Container, Sequence
from itertools import count

import numpy as np

from .draft import Draft, Match

# The first columns of a row are the numbers of a `Draft`, and a count is a number of tokens. `MADE`
# is 0 for a request with no draft, such as one in prefill.
MADE, MODEL_COUNT, AGREED, NUM_KEPT = range(4)
FOUND_TEXT, FOUND_LENGTH, FOUND_COUNT = FOUND = range(4, 7)
TAIL_TEXT, TAIL_LENGTH, TAIL_COUNT = TAIL = range(7, 10)
# From here on come `Draft.tokens`, `Draft.found.tokens` and `Draft.model`, each at the max width.
TOKENS = 10


def record_size(max_width: int) -> int:
    return TOKENS + 3 * max_width


def rows_of(drafts: Sequence[Draft | None], max_width: int) -> np.ndarray:
    """What the kernel writes for these drafts."""
    rows = np.zeros((len(drafts), record_size(max_width)), np.int32)
    for row, draft in zip(rows, drafts, strict=True):
        if draft is None:
            continue
        found, tail = ((m.text, m.length, len(m.tokens)) for m in (draft.found, draft.tail))
        row[:TOKENS] = 1, len(draft.model), draft.num_agreed, draft.num_kept, *found, *tail
        for part, tokens in enumerate((draft.tokens, draft.found.tokens, draft.model)):
            row[TOKENS + part * max_width :][: len(tokens)] = tokens
    return rows


def draft_of(row: np.ndarray) -> Draft | None:
    record = row.tolist()
    if not record[MADE]:
        return None
    max_width = (len(record) - TOKENS) // 3
    tail_at = TOKENS + record[NUM_KEPT]
    found_at, model_at = TOKENS + max_width, TOKENS + 2 * max_width
    found = record[found_at : found_at + record[FOUND_COUNT]]
    tail = record[tail_at : tail_at + record[TAIL_COUNT]]
    return Draft(
        record[model_at : model_at + record[MODEL_COUNT]],
        Match(record[FOUND_TEXT], record[FOUND_LENGTH], found),
        record[NUM_KEPT],
        Match(record[TAIL_TEXT], record[TAIL_LENGTH], tail),
    )


class PendingRecords:
    """The rows of the drafts that have been made, until a step verifies them."""

    def __init__(self, max_width: int, alive: Container[str]) -> None:
        """`alive` has the ids of the requests that have not finished."""
        self._alive, self._no_draft = alive, np.zeros((1, record_size(max_width)), np.int32)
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
