"""Append records from a thread, within a size cap. A failure costs records, never a request."""

import contextlib
import logging
import os
import threading
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..errors import UsageError
from ..utils.text import printable
from .format import OWN_FILE, Transcript, encode, new_file_name

logger = logging.getLogger(__name__)

DROP_REASONS = ("backlog", "size", "error")
_MAX_BACKLOG_BYTES = 64 << 20
# The oldest file is deleted whole, so at least 7/8 of the cap is kept.
_FILES_IN_CAP = 8
# Gateways that share a folder exceed the cap a little. At this multiple of it, the cap is wrong.
_FAR_OVER_CAP = 2
_FLUSH_SECONDS = 5
_BATCH_SECONDS, _BATCH_BYTES = 0.2, 1 << 20


class RecordWriter:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder, self._max_bytes = folder, max_bytes
        self._file_bytes = max_bytes // _FILES_IN_CAP
        self.written = 0
        self.dropped: Counter[str] = Counter()
        self._queue: deque[tuple[Transcript, Mapping[str, object], int]] = deque()
        self._closing = threading.Event()
        # Only one thread writes each of these, so they need no lock.
        self._bytes_queued = self._bytes_taken = 0
        self._descriptor: int | None = None
        self._failing = False
        self._thread = threading.Thread(target=self._run, name="recorder", daemon=True)

    def start(self) -> None:
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            probe = self.folder / f".{new_file_name()}"
            probe.touch(mode=0o600)
            probe.unlink()
            held = sum(self._own_files().values())
        except OSError as error:
            raise UsageError(
                f"Cannot record in {self.folder}: {error.strerror}. "
                "Give --record a folder that this user may write in."
            ) from error
        if held > _FAR_OVER_CAP * self._max_bytes:
            raise UsageError(
                f"{self.folder} holds {held:,} bytes of recordings, and --record-max-bytes is "
                f"{self._max_bytes:,}, so most of them would be deleted. Raise it to {held} or "
                "more, move the files away, or give --record another folder."
            )
        self._thread.start()
        logger.info("Recording requests in %s.", printable(str(self.folder)))

    def put(self, transcript: Transcript, fields: Mapping[str, object]) -> None:
        """Queue a record, or drop it if the disk is too far behind. This never blocks."""
        size, backlog = transcript.size, self._bytes_queued - self._bytes_taken
        if backlog and backlog + size > _MAX_BACKLOG_BYTES:
            self.dropped["backlog"] += 1
            return
        self._bytes_queued += size
        self._queue.append((transcript, fields, size))

    def close(self) -> None:
        """Write what is queued, but wait only a few seconds, since a disk may hang."""
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join(_FLUSH_SECONDS)

    def _run(self) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(_BATCH_SECONDS)
            while self._queue:
                self._write_batch()
        self._close_file()

    def _write_batch(self) -> None:
        """Write many records at once, since each system call takes the GIL from the event loop."""
        lines: list[bytes] = []
        room = min(_BATCH_BYTES, self._file_bytes)
        while self._queue and (not lines or self._queue[0][2] <= room):
            transcript, fields, size = self._queue.popleft()
            room -= size
            with self._dropping(1):
                if len(line := encode(transcript, fields)) > self._max_bytes:
                    self.dropped["size"] += 1
                else:
                    lines.append(line)
            self._bytes_taken += size
        if lines:
            with self._dropping(len(lines)):
                self._append(b"".join(lines))
                self.written += len(lines)
                self._failing = False

    @contextlib.contextmanager
    def _dropping(self, records: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._failing:  # Only an OSError's words are sure not to quote the request.
                cause = error.strerror if isinstance(error, OSError) else type(error).__name__
                logger.error("Requests are served but not recorded: %s.", cause)
            self._failing = True
            self.dropped["error"] += records

    def _append(self, lines: bytes) -> None:
        descriptor, end = self._file_with_room(len(lines))
        try:
            unwritten = memoryview(lines)
            while unwritten:
                unwritten = unwritten[os.write(descriptor, unwritten) :]
        except OSError:
            try:
                os.ftruncate(descriptor, end)
            except OSError:  # The next record must not continue the cut line.
                self._close_file()
            raise

    def _file_with_room(self, size: int) -> tuple[int, int]:
        """The descriptor and the length of a file that can take `size` more bytes."""
        if self._descriptor is not None:
            status = os.fstat(self._descriptor)
            # An operator or another gateway may have deleted the file.
            if status.st_nlink and status.st_size + size <= self._file_bytes:
                return self._descriptor, status.st_size
            self._close_file()
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._delete_oldest(self._max_bytes - max(size, self._file_bytes))
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND
        self._descriptor = os.open(self.folder / new_file_name(), flags, 0o600)
        return self._descriptor, 0

    def _delete_oldest(self, room: int) -> None:
        for name, size in sorted(self._own_files().items(), reverse=True):
            room -= size
            if room < 0:
                with contextlib.suppress(FileNotFoundError):
                    (self.folder / name).unlink()
                    logger.info(
                        "Deleted the recording %s (%d bytes), to keep within --record-max-bytes.",
                        name,
                        size,
                    )

    def _own_files(self) -> dict[str, int]:
        """The size of each file that a gateway wrote. No other file is counted or deleted."""
        sizes = {}
        with os.scandir(self.folder) as entries:
            for entry in entries:
                if OWN_FILE.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    with contextlib.suppress(FileNotFoundError):  # Another gateway deleted it.
                        sizes[entry.name] = entry.stat().st_size
        return sizes

    def _close_file(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(descriptor)
