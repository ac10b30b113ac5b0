"""Handlers for SIGTERM and Ctrl-C, installed for the whole of `serve`."""

import os
import signal
import sys
from collections.abc import Callable
from types import FrameType

from ..errors import INTERRUPTED
from ..utils import log_queue


class Signals:
    def __init__(self) -> None:
        # This is None until the gateway is ready. Before that, a signal exits immediately.
        self.on_stop: Callable[[], None] | None = None
        self.before_exit: Callable[[], None] = lambda: None
        self.stopped = False
        self.force_quit = False
        numbers = (signal.SIGTERM, signal.SIGINT)
        self._previous = {number: signal.signal(number, self._handle) for number in numbers}

    def close(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _: FrameType | None) -> None:
        again, self.stopped = self.stopped, True
        if self.on_stop is not None:
            # Only a second Ctrl-C ends the drain. SIGTERM often arrives twice: from the
            # supervisor, and forwarded by a parent process.
            self.force_quit |= again and number == signal.SIGINT
            self.on_stop()
        elif not again:
            # Exit without raising: an import can swallow an exception, and an exception would
            # not stop the thread that loads the model.
            try:
                self.before_exit()
                print("draftgate serve: stopped before it was ready.", file=sys.stderr)
                log_queue.drain()
            finally:
                os._exit(INTERRUPTED if number == signal.SIGINT else 0)
