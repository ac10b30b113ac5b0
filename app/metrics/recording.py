"""What became of the requests that `--record` chose."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from ..recording.writer import DROP_REASONS, RecordWriter


class RecordingMetrics(Collector):
    def __init__(self, labels: Mapping[str, str], writer: RecordWriter) -> None:
        self._labels, self._writer = labels, writer

    def collect(self) -> Iterator[CounterMetricFamily]:
        names, values = list(self._labels), list(self._labels.values())
        written = CounterMetricFamily("draftgate_records", "Requests recorded.", labels=names)
        written.add_metric(values, self._writer.written)
        yield written
        dropped = CounterMetricFamily(
            "draftgate_records_dropped",
            "Requests that were served, but could not be recorded.",
            labels=[*names, "reason"],
        )
        for reason in DROP_REASONS:
            dropped.add_metric([*values, reason], self._writer.dropped[reason])
        yield dropped
