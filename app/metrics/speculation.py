"""The speculation gauges, over a rolling window, and the counters behind them."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..engine_counters import EngineCounters
from .counts import Counts, Sources, by_source
from .latest import Latest
from .latest_by_group import LatestByGroup
from .registry import family

logger = logging.getLogger(__name__)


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
        max_k: int | None = None,
        baseline: str = "unmeasured",
        max_width: int | None = None,
    ) -> None:
        """`tokens` is K. Give `max_k` if K is steered, and `max_width` if the lookup runs."""
        self.tokens = tokens
        self.baseline = baseline
        # The share of a step at K=0 that the drafter takes. It is None until it is measured.
        self.drafter_share: float | None = None if baseline == "k0_drafter_running" else 0
        self._pinned = False
        self._busy_seconds = self._counted_at_zero = 0.0
        self._latest = Latest(self._judged_totals, window)
        self.by_group = LatestByGroup(window, clock)
        self.errors = 0
        self._labels = dict(labels)
        self._positions = max_width or max_k or tokens
        self._sources = None if max_width is None else Sources()
        self._steps_by_k = [] if max_k is None else [0] * (max_k + 1)
        self._policy_errors = self._auto = 0
        self._first_tokens: tuple[int, int] | None = None
        self._window = window
        self._clock = clock
        self._total = self._empty()
        self._seconds: deque[tuple[int, Counts]] = deque(maxlen=window + 1)

    def record(self, step: Counts) -> None:
        second = int(self._clock())
        if step.decode_steps:
            self._latest.before_step(second)
        if not self._seconds or self._seconds[-1][0] != second:
            self._seconds.append((second, Counts()))
        self._seconds[-1][1].add(step)
        self._total.add(step)

    def record_pin(self, pinned: bool) -> None:
        self._pinned = pinned
        self._latest.restart()
        self.by_group.restart()

    def record_error(self, message: str) -> None:
        """Count the exception that is being handled. Only the first is logged, with `message`."""
        self.errors += 1
        if self.errors == 1:
            logger.exception("%s Later errors are only counted.", message)

    def record_steering(self, engines: Sequence[EngineCounters]) -> None:
        self.tokens = max(engine["num_spec_tokens"] for engine in engines)
        self._auto = int(all(engine["auto"] for engine in engines))
        self._policy_errors = sum(engine["errors"] for engine in engines)
        verified, accepted = zip(*(engine["first_tokens"] for engine in engines), strict=True)
        self._first_tokens = sum(verified), sum(accepted)
        if lookups := [engine["lookup"] for engine in engines if "lookup" in engine]:
            self._sources = Sources.summed(lookups)
        steps = zip(*(engine["steps"] for engine in engines), strict=True)
        self._steps_by_k = list(map(sum, steps))
        seconds = sum(engine["seconds"] for engine in engines) - self._total.seconds
        at_zero = sum(engine["seconds_at_zero"] for engine in engines)
        self._busy_seconds = sum(engine["busy_seconds"] for engine in engines)
        # A smaller difference is rounding error. The seconds wait until the share is known.
        if seconds > 1e-6 and self.drafter_share is not None:
            baseline = (at_zero - self._counted_at_zero) * (1 - self.drafter_share)
            self._counted_at_zero = at_zero
            self.record(Counts(seconds=seconds, baseline_seconds=baseline))

    @property
    def sources(self) -> Sources:
        """Without a lookup, every draft is the drafter's."""
        return self._sources or Sources(
            drafted=by_source(self._total.verified_tokens),
            accepted=by_source(self._total.accepted_tokens),
        )

    @property
    def first_tokens(self) -> tuple[int, int]:
        """The drafter's own drafts that were verified, and those whose first token was accepted."""
        verified, accepted = self._total.verified_by_position, self._total.accepted_by_position
        return self._first_tokens or (sum(verified[:1]), sum(accepted[:1]))

    def recent(self) -> Counts:
        oldest = int(self._clock()) - self._window
        recent = self._empty()
        for second, counts in self._seconds:
            if second >= oldest:
                recent.add(counts)
        return recent

    def collect(self) -> Iterator[Metric]:
        recent, total, sources = self.recent(), self._total, self.sources
        gauge = partial(family, GaugeMetricFamily, self._labels)
        yield gauge("acceptance_rate", "Accepted / verified draft tokens.", recent.acceptance_rate)
        yield gauge(
            "tokens_per_step", "Tokens per request per decode step.", recent.tokens_per_step
        )
        yield gauge("mean_accepted_length", "1 + accepted / drafts.", recent.mean_accepted_length)
        text = "Accepted / verified draft tokens, by their position in the draft."
        rates = _numbered(recent.position_acceptance_rates)
        yield gauge("position_acceptance_rate", text, rates, by="position")
        yield gauge("speculative_tokens", "K, the tokens proposed in a step.", self.tokens)
        yield gauge("speculation_auto", "1 while the policy chooses K.", self._auto)
        yield gauge("speculation_pinned", "1 while the admin route pins K.", self._pinned)
        yield gauge("lookup_active", "1 while the lookup is on.", sources.active)

        counter = partial(family, CounterMetricFamily, self._labels)
        yield counter("decode_steps", "Decode steps, summed over requests.", total.decode_steps)
        yield counter("decode_tokens", "Tokens committed by decode steps.", total.decode_tokens)
        yield counter("drafts", "Drafts verified.", total.drafts)
        yield counter("verified_tokens", "Draft tokens verified.", total.verified_tokens)
        yield counter("accepted_tokens", "Draft tokens accepted.", total.accepted_tokens)
        for verb, counts in (
            ("verified", total.verified_by_position),
            ("accepted", total.accepted_by_position),
        ):
            text = f"Draft tokens {verb}, by their position in the draft."
            yield counter(f"position_{verb}_tokens", text, _numbered(counts), by="position")
        yield counter("statistics_errors", "Engine steps that could not be counted.", self.errors)
        yield counter("policy_errors", "Errors that forced a fixed K.", self._policy_errors)
        yield counter("lookup_errors", "Errors that turned the lookup off.", sources.errors)
        yield counter("steps", "Engine steps, by K.", _numbered(self._steps_by_k, 0), by="k")
        text = "Draft tokens verified, by source."
        yield counter("source_draft_tokens", text, sources.drafted, by="source")
        text = "Draft tokens accepted, by source."
        yield counter("source_accepted_tokens", text, sources.accepted, by="source")
        text = (
            "The drafter's own drafts that were verified, and those with an accepted first token."
        )
        yield counter("drafter_first_tokens", text, self._first_tokens_by_outcome(), by="outcome")

        text = "Decode throughput / the baseline's."
        yield gauge("speedup_estimate", text, {self.baseline: recent.speedup}, by="baseline")
        text = "Seconds of the decode steps whose speed-up is known."
        yield counter("estimated_seconds", text, {self.baseline: total.seconds}, by="baseline")
        text = "Seconds that the baseline would have taken for the tokens of those steps."
        seconds = {self.baseline: total.baseline_seconds}
        yield counter("baseline_seconds", text, seconds, by="baseline")
        yield counter(
            "busy_seconds", "Seconds of all steps, where K can change.", self._busy_seconds
        )
        share = math.nan if self.drafter_share is None else self.drafter_share
        yield gauge("drafter_k0_share", "The drafter's share of a step at K=0.", share)

        text = "The growth of a counter over the latest traffic, for `draftgate status`."
        yield gauge("latest", text, self._latest.growth(), by="counter")
        last = self._latest.last_second
        age = math.nan if last is None else int(self._clock()) - last
        yield gauge("latest_age_seconds", "The time since that traffic.", age)

    def _first_tokens_by_outcome(self) -> dict[str, int]:
        return dict(zip(("verified", "accepted"), self.first_tokens, strict=True))

    def _judged_totals(self) -> dict[str, float]:
        """Each has the name of its counter, and after a slash the value of its label."""
        total, sources = self._total, self.sources
        names = ("decode_steps", "decode_tokens", "drafts", "verified_tokens", "accepted_tokens")
        totals = {name: getattr(total, name) for name in names}
        totals |= {"estimated_seconds": total.seconds, "baseline_seconds": total.baseline_seconds}
        for name, counts in (
            ("source_draft_tokens", sources.drafted),
            ("source_accepted_tokens", sources.accepted),
            ("drafter_first_tokens", self._first_tokens_by_outcome()),
        ):
            totals |= {f"{name}/{label}": count for label, count in counts.items()}
        return totals

    def _empty(self) -> Counts:
        """Every position is there from the start, so that PromQL sees its first increase."""
        zeros = [0] * self._positions
        return Counts(verified_by_position=zeros, accepted_by_position=zeros.copy())


def _numbered(values: Sequence[float], first: int = 1) -> dict[str, float]:
    return {str(number): value for number, value in enumerate(values, first)}
