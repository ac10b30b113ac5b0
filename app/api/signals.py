"""SIGTERM and Ctrl-C, from the first moment of `serve` to its last."""

import os
import signal
import sys
from collections.abc import Callable
from types import FrameType

from ..errors import INTERRUPTED
from ..utils import log_queue


class Signals:
    def __init__(self) -> None:
        # Until the gateway is ready there is nothing to drain, and a signal ends it at once.
        self.on_stop: Callable[[], None] | None = None
        self.before_exit: Callable[[], None] = lambda: None
        self.stopped = False
        self.hurried = False
        numbers = (signal.SIGTERM, signal.SIGINT)
        self._previous = {number: signal.signal(number, self._handle) for number in numbers}

    def close(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _: FrameType | None) -> None:
        again, self.stopped = self.stopped, True
        if self.on_stop is not None:
            # Not SIGTERM, which often comes twice: from a supervisor, and passed on by a parent.
            self.hurried |= again and number == signal.SIGINT
            self.on_stop()
        elif not again:
            # Not an exception: imports swallow those, and none would reach the thread that loads.
            try:
                self.before_exit()
                print("draftgate serve: stopped before it was ready.", file=sys.stderr)
                log_queue.drain()
            finally:
                os._exit(INTERRUPTED if number == signal.SIGINT else 0)
