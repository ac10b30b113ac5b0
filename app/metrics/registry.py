"""Draftgate's Prometheus registry, which gives every series our prefix and the same labels."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Gauge
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

# One value, or a value for each value of a label.
Reading = float | Mapping[str, float]


def family(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    labels: Mapping[str, str],
    name: str,
    text: str,
    reading: Reading,
    by: str = "",
) -> Metric:
    """A series as a collector yields it. `by` names the label whose values key the reading."""
    result = kind(f"draftgate_{name}", text, labels=[*labels, by] if by else list(labels))
    if isinstance(reading, Mapping):
        for label, value in reading.items():
            result.add_metric([*labels.values(), label], value)
    else:
        result.add_metric(list(labels.values()), reading)
    return result


@dataclass(eq=False)
class _ReadAtScrape(Collector):
    read: Callable[[], Metric]

    def collect(self) -> Iterator[Metric]:
        yield self.read()


class Registry(CollectorRegistry):
    """The default registry would not do, because vLLM removes collectors from it as it starts."""

    def __init__(self, labels: Mapping[str, str]) -> None:
        super().__init__()
        self.labels = labels

    def gauge(self, name: str, text: str, **more_labels: str) -> Gauge:
        labels = {**self.labels, **more_labels}
        return Gauge(f"draftgate_{name}", text, list(labels), registry=self).labels(**labels)

    def counter(self, name: str, text: str, read: Callable[[], Reading], by: str = "") -> None:
        """Export a count that is kept elsewhere. `read` is called at each scrape."""
        self.register(
            _ReadAtScrape(lambda: family(CounterMetricFamily, self.labels, name, text, read(), by))
        )
