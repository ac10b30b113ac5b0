"""A step's drafts as the V2 worker's kernel writes them: a row of integers for each request."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .draft import Draft, Match

# The first columns of a row. `MADE` is 0 for a request that is still in prefill.
MADE, NUM_KEPT, FOUND_TEXT, FOUND_LENGTH, FOUND_COUNT, TAIL_TEXT, TAIL_LENGTH, TAIL_COUNT = range(8)
# From here on come the merged draft, `Draft.found` and the model's draft. Each takes as many
# columns as the widest draft has tokens.
TOKENS = 8


def record_size(width: int) -> int:
    return TOKENS + 3 * width


class DraftRecords(NamedTuple):
    req_ids: Sequence[str]
    rows: np.ndarray
    # How many tokens the model drafted for each request.
    depth: int

    @classmethod
    def of(cls, drafts: Mapping[str, Draft | None], depth: int, width: int) -> "DraftRecords":
        """The rows that the kernel writes for these drafts. None is a request in prefill."""
        rows = np.zeros((len(drafts), record_size(width)), np.int32)
        for row, draft in zip(rows, drafts.values(), strict=True):
            if draft is None:
                continue
            found, tail = ((m.text, m.length, len(m.tokens)) for m in (draft.found, draft.tail))
            row[:TOKENS] = 1, draft.num_kept, *found, *tail
            for part, tokens in enumerate((draft.tokens, draft.found.tokens, draft.model)):
                row[TOKENS + part * width :][: len(tokens)] = tokens
        return cls(list(drafts), rows, depth)

    def draft(self, row: int) -> Draft | None:
        record = self.rows[row].tolist()
        if not record[MADE]:
            return None
        width = (len(record) - TOKENS) // 3
        tail_at, found_at, model_at = TOKENS + record[NUM_KEPT], TOKENS + width, TOKENS + 2 * width
        found = record[found_at : found_at + record[FOUND_COUNT]]
        tail = record[tail_at : tail_at + record[TAIL_COUNT]]
        return Draft(
            record[model_at : model_at + self.depth],
            Match(record[FOUND_TEXT], record[FOUND_LENGTH], found),
            record[NUM_KEPT],
            Match(record[TAIL_TEXT], record[TAIL_LENGTH], tail),
        )


NO_RECORDS = DraftRecords((), np.zeros((0, TOKENS), np.int32), 0)
