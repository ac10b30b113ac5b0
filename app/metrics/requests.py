"""HTTP requests, by route and status."""

from collections.abc import Mapping
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from ..errors import Reason

_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)


class RequestMetrics:
    def __init__(self, labels: Mapping[str, str], registry: CollectorRegistry) -> None:
        self._labels = tuple(labels.values())
        self._requests = Counter(
            "draftgate_requests",
            "Finished HTTP requests.",
            [*labels, "route", "status"],
            registry=registry,
        )
        self._duration = Histogram(
            "draftgate_request_duration_seconds",
            "Time from a request's arrival to the end of its response.",
            [*labels, "route"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._in_flight = Gauge(
            "draftgate_requests_in_flight",
            "HTTP requests being answered, this scrape included.",
            list(labels),
            registry=registry,
        ).labels(*self._labels)
        self._refusals = Counter(
            "draftgate_refusals",
            "Requests refused for a key, a limit or the gateway's state.",
            [*labels, "reason"],
            registry=registry,
        )
        for reason in get_args(Reason):  # From the start, so that PromQL sees the first increase.
            self._refusals.labels(*self._labels, reason)
        self.queue_length, self.queue_limit, self.ready = (
            Gauge(f"draftgate_{name}", text, list(labels), registry=registry).labels(*self._labels)
            for name, text in {
                "queue_length": "Sequences admitted and not yet answered, running ones included.",
                "queue_limit": "The most that are admitted.",
                "ready": "1 while the gateway takes traffic.",
            }.items()
        )

    def refused(self, reason: Reason) -> None:
        self._refusals.labels(*self._labels, reason).inc()

    def started(self) -> None:
        self._in_flight.inc()

    def finished(self, route: str, status: int, seconds: float) -> None:
        self._in_flight.dec()
        self._requests.labels(*self._labels, route, status).inc()
        self._duration.labels(*self._labels, route).observe(seconds)
