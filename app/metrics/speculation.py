"""The speculation gauges, over a rolling window, and the counters behind them."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .counts import Counts
from .sources import Sources, by_source

logger = logging.getLogger(__name__)

Family = type[CounterMetricFamily] | type[GaugeMetricFamily]


class SpeculationMetrics(Collector):
    """Recording only adds to counts. The ratios are computed at each scrape.

    There is no lock: steps and scrapes both arrive on the event loop.
    """

    def __init__(
        self,
        labels: Mapping[str, str],
        tokens: int,
        window: int,
        clock: Callable[[], float] = time.monotonic,
        ceiling: int | None = None,
        baseline: str = "unmeasured",
        widest: int | None = None,
    ) -> None:
        """`tokens` is K. `ceiling` is given where K is steered, `widest` where a lookup runs."""
        self.tokens = tokens
        self.baseline = baseline
        self.errors = 0
        self._labels = dict(labels)
        self._positions = widest or ceiling or tokens
        self._sources = None if widest is None else Sources()
        self._steps_by_k = [] if ceiling is None else [0] * (ceiling + 1)
        self._policy_errors = self._auto = 0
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

    def record_error(self, message: str) -> None:
        """Count the exception that is being handled. Only the first is logged, with `message`."""
        self.errors += 1
        if self.errors == 1:
            logger.exception("%s Later errors are only counted.", message)

    def record_steering(self, engines: Sequence[Mapping[str, Any]]) -> None:
        """Take each engine core's `Steering.counters`, which are running totals."""
        self.tokens = max(engine["num_spec_tokens"] for engine in engines)
        self._auto = int(all(engine["auto"] for engine in engines))
        self._policy_errors = sum(engine["errors"] for engine in engines)
        if lookups := [engine["lookup"] for engine in engines if "lookup" in engine]:
            self._sources = Sources.summed(lookups)
        steps = zip(*(engine["steps"] for engine in engines), strict=True)
        self._steps_by_k = list(map(sum, steps))
        seconds = sum(engine["seconds"] for engine in engines) - self._total.seconds
        at_zero = sum(engine["seconds_at_zero"] for engine in engines)
        if seconds > 1e-6:  # A smaller difference is rounding error.
            self.record(
                Counts(seconds=seconds, baseline_seconds=at_zero - self._total.baseline_seconds)
            )

    @property
    def sources(self) -> Sources:
        """Without a lookup, every draft is the drafter's."""
        return self._sources or Sources(
            drafted=by_source(self._total.verified_tokens),
            accepted=by_source(self._total.accepted_tokens),
        )

    def recent(self) -> Counts:
        oldest = int(self._clock()) - self._window
        recent = self._empty()
        for second, counts in self._seconds:
            if second >= oldest:
                recent.add(counts)
        return recent

    def collect(self) -> Iterator[Metric]:
        recent, total, sources = self.recent(), self._total, self.sources
        gauges: dict[str, tuple[str, float | Sequence[float]]] = {
            "acceptance_rate": ("Accepted / verified draft tokens.", recent.acceptance_rate),
            "tokens_per_step": ("Tokens per request per decode step.", recent.tokens_per_step),
            "mean_accepted_length": ("1 + accepted tokens / drafts.", recent.mean_accepted_length),
            "position_acceptance_rate": (
                "Share of the drafts reaching a position whose token there was accepted.",
                recent.position_acceptance_rates,
            ),
            "speculative_tokens": ("The proposal length K now.", self.tokens),
            "speculation_auto": ("1 while the policy chooses K.", self._auto),
            "lookup_active": ("1 while the lookup is on.", int(sources.active)),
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
            "policy_errors": ("Errors that made K fall back to a fixed one.", self._policy_errors),
            "lookup_errors": ("Errors that turned the lookup off.", sources.errors),
        }
        for name, (text, value) in gauges.items():
            yield self._family(GaugeMetricFamily, name, text, value)
        for name, (text, value) in counters.items():
            yield self._family(CounterMetricFamily, name, text, value)
        text = "Engine steps, by the K that they drafted."
        yield self._family(CounterMetricFamily, "steps", text, self._steps_by_k, "k", 0)
        yield self._by_source("draft", "Draft tokens verified, by source.", sources.drafted)
        yield self._by_source("accepted", "Draft tokens accepted, by source.", sources.accepted)
        with_baseline: list[tuple[Family, str, str, float]] = [
            (
                GaugeMetricFamily,
                "speedup_estimate",
                "Decode throughput / the baseline's.",
                recent.speedup,
            ),
            (
                CounterMetricFamily,
                "estimated_seconds",
                "Decoding whose speed-up is known.",
                total.seconds,
            ),
            (
                CounterMetricFamily,
                "baseline_seconds",
                "The same, at the baseline.",
                total.baseline_seconds,
            ),
        ]
        for kind, name, text, figure in with_baseline:
            family = kind(f"draftgate_{name}", text, labels=[*self._labels, "baseline"])
            family.add_metric([*self._labels.values(), self.baseline], figure)
            yield family

    def _empty(self) -> Counts:
        """Every position is there from the start, so that PromQL sees its first increase."""
        zeros = [0] * self._positions
        return Counts(verified_by_position=zeros, accepted_by_position=zeros.copy())

    def _by_source(self, name: str, text: str, counts: Mapping[str, int]) -> Metric:
        labels = [*self._labels, "source"]
        family = CounterMetricFamily(f"draftgate_source_{name}_tokens", text, labels=labels)
        for source, count in counts.items():
            family.add_metric([*self._labels.values(), source], count)
        return family

    def _family(
        self,
        kind: Family,
        name: str,
        text: str,
        value: float | Sequence[float],
        label: str = "position",
        first: int = 1,
    ) -> Metric:
        names, values = list(self._labels), list(self._labels.values())
        if not isinstance(value, Sequence):
            family = kind(f"draftgate_{name}", text, labels=names)
            family.add_metric(values, value)
            return family
        family = kind(f"draftgate_{name}", text, labels=[*names, label])
        for position, item in enumerate(value, start=first):
            family.add_metric([*values, str(position)], item)
        return family
