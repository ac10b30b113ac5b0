"""Step statistics and HTTP requests, as Prometheus counters and gauges."""

from .counts import Counts
from .gateway import Metrics
from .speculation import SpeculationMetrics

__all__ = ["Counts", "Metrics", "SpeculationMetrics"]
