"""What the V2 worker drafted in one step, as it travels to the scheduler."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...control.lookup.draft import Draft, Match

# The columns of a request's record. `MADE` is 0 for a request that is still in prefill.
MADE, NUM_KEPT, FOUND_TEXT, FOUND_LENGTH, FOUND_COUNT, TAIL_TEXT, TAIL_LENGTH, TAIL_COUNT = range(8)
# From here on: the merged draft, `Draft.found`, and the model's draft. The first
# two take `width` columns each.
TOKENS = 8


@dataclass(frozen=True)
class LookupReport:
    req_ids: Sequence[str] = ()
    # One record for each request, as C integers. Bytes cost least to pickle.
    records: bytes = b""
    depth: int = 0
    width: int = 0
    # The type of the exception that turned the lookup off.
    failure: str | None = None

    def drafts(self) -> dict[str, Draft]:
        numbers = memoryview(self.records).cast("i")
        found_at, model_at = TOKENS + self.width, TOKENS + 2 * self.width
        size = model_at + self.depth
        drafts = {}
        for row, req_id in enumerate(self.req_ids):
            record = numbers[row * size : (row + 1) * size].tolist()
            if not record[MADE]:
                continue
            tail_at = TOKENS + record[NUM_KEPT]
            found = record[found_at : found_at + record[FOUND_COUNT]]
            tail = record[tail_at : tail_at + record[TAIL_COUNT]]
            drafts[req_id] = Draft(
                record[model_at:],
                Match(record[FOUND_TEXT], record[FOUND_LENGTH], found),
                record[NUM_KEPT],
                Match(record[TAIL_TEXT], record[TAIL_LENGTH], tail),
            )
        return drafts
