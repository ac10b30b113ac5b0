"""Whether the gateway had to start again without its defaults, and why."""

from collections.abc import Mapping, Sequence

from prometheus_client import CollectorRegistry, Gauge

_MAX_CAUSE_CHARS = 300


def export_fallback(
    labels: Mapping[str, str], registry: CollectorRegistry, dropped: Sequence[str], cause: str
) -> None:
    labels = {**labels, "dropped": ",".join(dropped), "cause": cause[:_MAX_CAUSE_CHARS]}
    text = "1 if the first start failed, and the gateway runs without the defaults in `dropped`."
    gauge = Gauge("draftgate_start_fallback", text, list(labels), registry=registry)
    gauge.labels(**labels).set(bool(dropped))
