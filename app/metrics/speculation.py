"""The speculation gauges, over a rolling window, and the counters behind them."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from app.metrics.counts import Counts

Family = type[CounterMetricFamily] | type[GaugeMetricFamily]


class SpeculationMetrics(Collector):
    """Recording only adds whole numbers. Ratios are worked out when Prometheus asks.

    There is no lock: steps and scrapes both arrive on the event loop.
    """

    def __init__(
        self,
        labels: Mapping[str, str],
        tokens: int,
        window: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.tokens = tokens
        self.errors = 0
        self._labels = dict(labels)
        self._positions = tokens
        self._window = window
        self._clock = clock
        self._total = self._empty()
        self._seconds: deque[tuple[int, Counts]] = deque(maxlen=window + 1)

    def record(self, step: Counts) -> None:
        second = int(self._clock())
        if not self._seconds or self._seconds[-1][0] != second:
            self._seconds.append((second, Counts()))
        self._seconds[-1][1].add(step)
        self._total.add(step)

    def recent(self) -> Counts:
        oldest = int(self._clock()) - self._window
        recent = self._empty()
        for second, counts in self._seconds:
            if second >= oldest:
                recent.add(counts)
        return recent

    def collect(self) -> Iterator[Metric]:
        recent, total = self.recent(), self._total
        gauges: dict[str, tuple[str, float | Sequence[float]]] = {
            "acceptance_rate": ("Accepted / verified draft tokens.", recent.acceptance_rate),
            "tokens_per_step": ("Tokens per request per decode step.", recent.tokens_per_step),
            "mean_accepted_length": ("1 + accepted tokens / drafts.", recent.mean_accepted_length),
            "position_acceptance_rate": (
                "Share of the drafts reaching a position whose token there was accepted.",
                recent.position_acceptance_rates,
            ),
            "speculative_tokens": ("The proposal length K now.", self.tokens),
        }
        counters: dict[str, tuple[str, float | Sequence[float]]] = {
            "decode_steps": ("Decode steps, one for each request in a batch.", total.decode_steps),
            "decode_tokens": ("Tokens committed by decode steps.", total.decode_tokens),
            "drafts": ("Drafts verified.", total.drafts),
            "verified_tokens": ("Draft tokens verified.", total.verified_tokens),
            "accepted_tokens": ("Draft tokens accepted.", total.accepted_tokens),
            "position_verified_tokens": ("Verified, by position.", total.verified_by_position),
            "position_accepted_tokens": ("Accepted, by position.", total.accepted_by_position),
            "statistics_errors": ("Engine steps that could not be counted.", self.errors),
        }
        for name, (text, value) in gauges.items():
            yield self._family(GaugeMetricFamily, name, text, value)
        for name, (text, value) in counters.items():
            yield self._family(CounterMetricFamily, name, text, value)

    def _empty(self) -> Counts:
        """Every position is there from the start, so that PromQL sees its first increase."""
        zeros = [0] * self._positions
        return Counts(verified_by_position=zeros, accepted_by_position=zeros.copy())

    def _family(self, kind: Family, name: str, text: str, value: float | Sequence[float]) -> Metric:
        names, values = list(self._labels), list(self._labels.values())
        if not isinstance(value, Sequence):
            family = kind(f"draftgate_{name}", text, labels=names)
            family.add_metric(values, value)
            return family
        family = kind(f"draftgate_{name}", text, labels=[*names, "position"])
        for position, item in enumerate(value, start=1):
            family.add_metric([*values, str(position)], item)
        return family
