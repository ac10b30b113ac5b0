"""What drafting gave the latest requests of each key's name and each kind, for `status --by`."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..defaults import MIN_DECODE_STEPS
from ..request_context import DRAFTING_COUNTS

_SERIES = "draftgate_latest_by_group"


@dataclass(slots=True)
class _Periods:
    """A group's counts in the period that began at `began`, and in the one before it."""

    began: float
    current: Counter[str] = field(default_factory=Counter)
    previous: Counter[str] = field(default_factory=Counter)


class LatestByGroup:
    """Each group has periods of its own, so a team with few requests still has enough to judge."""

    def __init__(self, window: int, clock: Callable[[], float]) -> None:
        self._window, self._clock = window, clock
        self._groups: dict[str, dict[str, _Periods]] = {"key": {}, "kind": {}}

    def add(self, by: str, name: str, counts: Mapping[str, int]) -> None:
        groups, now = self._groups[by], self._clock()
        if (periods := groups.get(name)) is None:
            periods = groups[name] = _Periods(now)
        elif (
            now - periods.began >= self._window
            and periods.current["decode_steps"] >= MIN_DECODE_STEPS
        ):
            periods = groups[name] = _Periods(now, previous=periods.current)
        periods.current.update(counts)

    def restart(self) -> None:
        """Forget the requests so far, because they ran under another setting."""
        for groups in self._groups.values():
            groups.clear()

    def export(self, by: str) -> bytes:
        """Prometheus' text, written directly for the reason that `KeyMetrics` gives.

        No key's name or kind has a character that needs escaping.
        """
        lines = [
            f'{_SERIES}{{group="{name}",counter="{counter}"}} '
            f"{periods.previous[counter] + periods.current[counter]}\n"
            for name, periods in self._groups[by].items()
            for counter in DRAFTING_COUNTS
        ]
        return "".join([f"# TYPE {_SERIES} gauge\n", *lines]).encode()
