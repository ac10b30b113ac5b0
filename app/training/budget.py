"""The time that is left of `--budget`, over all resumptions."""

import contextlib
import time
from collections.abc import Iterator

from .folder import TrainingFolder
from .record import Record


class Budget:
    def __init__(
        self, seconds: float, began: float, record: Record, folder: TrainingFolder
    ) -> None:
        """`began` is when this command did, by `time.monotonic`."""
        self._seconds, self._record, self._folder = seconds, record, folder
        self._began = began - record.seconds

    @property
    def seconds_left(self) -> float:
        return self._seconds - (time.monotonic() - self._began)

    def save(self) -> None:
        """Save the record, with the time that has been spent."""
        self._record.seconds = time.monotonic() - self._began
        self._folder.save_record(self._record)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        stopped = time.monotonic()
        try:
            yield
        finally:
            self._began += time.monotonic() - stopped
