"""Standard output and error, written by a thread. A reader that stops then stalls no request.

The streams themselves are replaced, because `logging.handlers.QueueHandler` would cover only
some of what is written: not `print`, warnings, or the handlers that vLLM and uvicorn add later.
"""

import atexit
import io
import logging
import os
import queue
import sys
import threading
import time
from typing import Any

from .. import PACKAGE

_MAX_BYTES = 4 << 20
_DRAIN_SECONDS = 2


class Writer:
    """What does not fit in the queue, or cannot be written, is dropped and counted."""

    def __init__(self, descriptor: int, max_bytes: int = _MAX_BYTES) -> None:
        self._descriptor, self._max_bytes, self._pid = descriptor, max_bytes, os.getpid()
        # Unlike `Queue`, this is reentrant, so a signal handler may log too.
        self._queue: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._put = self._taken = 0  # In bytes.
        self._overflowed = self._failed = self._reported = 0  # In lines.
        threading.Thread(target=self._run, name="log", daemon=True).start()

    @property
    def dropped_lines(self) -> int:
        return self._overflowed + self._failed

    def put(self, data: bytes) -> None:
        if os.getpid() != self._pid:  # A fork has no such thread.
            self._write(data)
        elif self._put - self._taken > self._max_bytes:
            self._overflowed += data.count(b"\n")
        else:
            self._put += len(data)
            self._queue.put(data)

    def drain(self) -> None:
        deadline = time.monotonic() + _DRAIN_SECONDS
        while self._taken < self._put and time.monotonic() < deadline:
            time.sleep(0.01)

    def _run(self) -> None:
        while True:
            data = b"".join(self._queue.get() for _ in range(max(1, self._queue.qsize())))
            unwritten = self._write(data)
            self._failed += unwritten.count(b"\n")
            if not unwritten and (lost := self.dropped_lines - self._reported):
                self._reported += lost
                self._write(b"draftgate: %d lines of this log could not be written.\n" % lost)
            self._taken += len(data)

    def _write(self, data: bytes) -> bytes:
        """Return the part that could not be written."""
        try:
            while data:
                data = data[os.write(self._descriptor, data) :]
        except OSError:  # A full disk, or a closed pipe.
            pass
        return data


class _Stream(io.RawIOBase):
    def __init__(self, descriptor: int, writer: Writer) -> None:
        self._descriptor, self._writer = descriptor, writer
        self.name = f"<descriptor {descriptor}>"

    def write(self, data: Any) -> int:
        self._writer.put(bytes(data))
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)


_writers: list[Writer] = []


def install() -> None:
    """Replace both streams for good, unless a host program has already replaced one."""
    out, err = sys.stdout, sys.stderr
    if not (out and err) or (out, err) != (sys.__stdout__, sys.__stderr__):
        return
    # If both go to one file, they share a queue, which keeps their lines in order.
    _writers.extend(map(Writer, [1] if os.path.sameopenfile(1, 2) else [1, 2]))
    sys.stdout = _text(1, _writers[0], out.encoding)
    sys.stderr = _text(2, _writers[-1], err.encoding)
    for handler in logging.getLogger(PACKAGE).handlers:
        if isinstance(handler, logging.StreamHandler):
            handler.setStream(sys.stderr)
    atexit.register(drain)


def drain() -> None:
    for writer in _writers:
        writer.drain()


def dropped_lines() -> int:
    return sum(writer.dropped_lines for writer in _writers)


def _text(descriptor: int, writer: Writer, encoding: str) -> io.TextIOWrapper:
    stream: Any = _Stream(descriptor, writer)
    return io.TextIOWrapper(stream, encoding, errors="backslashreplace", line_buffering=True)
