"""How much some counters have grown over the latest traffic, which `draftgate status` judges.

The gauges' window would be empty a minute after the last request. This one stops with the traffic.
"""

from collections import deque
from collections.abc import Callable, Mapping

from ..defaults import MIN_DECODE_STEPS


class Latest:
    def __init__(self, totals: Callable[[], Mapping[str, float]], window: int) -> None:
        self._totals, self._window = totals, window
        # The totals at the start of each second in which a request decoded.
        self._marks: deque[Mapping[str, float]] = deque(maxlen=window + MIN_DECODE_STEPS)
        self.last_second: int | None = None

    def before_step(self, second: int) -> None:
        if second != self.last_second:
            self.last_second = second
            self._marks.append(self._totals())

    def restart(self) -> None:
        """Forget the traffic so far, because it ran under another setting."""
        self._marks.clear()
        self.last_second = None

    def growth(self) -> dict[str, float]:
        """On a slow machine, it reaches further back than the window, for enough steps to judge."""
        start = now = self._totals()
        for seconds, start in enumerate(reversed(self._marks), 1):
            if (
                seconds >= self._window
                and now["decode_steps"] - start["decode_steps"] >= MIN_DECODE_STEPS
            ):
                break
        return {name: total - start[name] for name, total in now.items()}
