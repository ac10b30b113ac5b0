"""Step statistics and HTTP requests, as Prometheus counters and gauges."""

from prometheus_client import CollectorRegistry

from .counts import Counts
from .keys import KeyMetrics
from .log import LogMetrics
from .requests import RequestMetrics
from .speculation import SpeculationMetrics

__all__ = ["Counts", "KeyMetrics", "Metrics", "RequestMetrics", "SpeculationMetrics"]


class Metrics:
    """A registry of our own, because vLLM resets collectors in the default one as it starts."""

    def __init__(
        self,
        model: str,
        method: str,
        tokens: int,
        window: int,
        ceiling: int | None = None,
        baseline: str = "unmeasured",
        widest: int | None = None,
    ) -> None:
        self.labels = labels = {"model": model, "method": method}
        self.registry = CollectorRegistry()
        self.requests = RequestMetrics(labels, self.registry)
        self.keys = KeyMetrics(labels, self.registry)
        self.speculation = SpeculationMetrics(
            labels, tokens, window, ceiling=ceiling, baseline=baseline, widest=widest
        )
        self.registry.register(self.speculation)
        self.registry.register(LogMetrics(labels))
