"""What drafting gives each kind of request. `keys.metrics` counts the same for each key."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from ..request_context import DRAFTING_COUNTS
from ..request_kinds import KINDS
from .registry import family


class KindMetrics(Collector):
    def __init__(self, labels: Mapping[str, str]) -> None:
        self._labels = labels
        self._counts = {name: dict.fromkeys(KINDS, 0) for name in DRAFTING_COUNTS}

    def add(self, kind: str, counts: Mapping[str, int]) -> None:
        for name, count in counts.items():
            self._counts[name][kind] += count

    def collect(self) -> Iterator[Metric]:
        for name, text in DRAFTING_COUNTS.items():
            counts, text = self._counts[name], f"{text}, by kind of request."
            yield family(CounterMetricFamily, self._labels, f"kind_{name}", text, counts, "kind")
