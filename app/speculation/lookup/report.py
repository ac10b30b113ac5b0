"""What the V2 worker drafted in one step, as it travels to the scheduler."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .records import record_size


@dataclass(frozen=True)
class LookupReport:
    req_ids: Sequence[str] = ()
    # The rows of `control.lookup.records`. Bytes cost least to pickle.
    records: bytes = b""
    width: int = 0
    # The type of the exception that turned the lookup off.
    failure: str | None = None

    def rows(self) -> np.ndarray:
        return np.frombuffer(self.records, np.int32).reshape(-1, record_size(self.width))
