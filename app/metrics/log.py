"""A counter of the log lines that were dropped."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from ..utils import log_queue


class LogMetrics(Collector):
    def __init__(self, labels: Mapping[str, str]) -> None:
        self._labels = labels

    def collect(self) -> Iterator[CounterMetricFamily]:
        dropped = CounterMetricFamily(
            "draftgate_log_dropped_lines",
            "Lines of the front end's log that its reader was too slow for, or its disk too full.",
            labels=list(self._labels),
        )
        dropped.add_metric(list(self._labels.values()), log_queue.dropped_lines())
        yield dropped
