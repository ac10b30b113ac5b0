"""The trainer's stdin and stdout. It exits when the gateway closes them, or is killed."""

import os
import sys
import threading
import time
from collections.abc import Callable

from ..messages import Job, Order, Report

_REPORT_SECONDS = 0.5


class Link:
    def __init__(self) -> None:
        # Whatever a library prints goes to the log, and not into our lines.
        self._out = os.fdopen(os.dup(1), "w", encoding="utf-8")
        os.dup2(2, 1)
        self._lock = threading.Lock()
        self._report = Report()
        self.job = Job.model_validate_json(sys.stdin.buffer.readline())
        self.count_wanted: Callable[[], int] = lambda: 0

    def start(self) -> None:
        self.order = Order.model_validate_json(sys.stdin.buffer.readline())
        threading.Thread(target=self._read_orders, daemon=True).start()
        threading.Thread(target=self._send_reports, daemon=True).start()

    def add(self, **counts: float) -> None:
        with self._lock:
            for name, count in counts.items():
                setattr(self._report, name, getattr(self._report, name) + count)

    def set(self, **fields: object) -> None:
        with self._lock:
            self._report = self._report.model_copy(update=fields)

    def flush(self) -> None:
        with self._lock:
            report, self._report = self._report, Report(state=self._report.state)
            report.wanted = self.count_wanted()
            print(report.model_dump_json(), file=self._out, flush=True)

    def _read_orders(self) -> None:
        try:
            for line in sys.stdin.buffer:
                self.order = Order.model_validate_json(line)
        finally:
            os._exit(0)

    def _send_reports(self) -> None:
        while True:
            self.flush()
            time.sleep(_REPORT_SECONDS)
