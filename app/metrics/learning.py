"""The series of the drafter's checkpoint, its swaps, and the trainer of `--learn`."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Literal, get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .counts import ratio
from .registry import family

Outcome = Literal["promoted", "rejected", "rolled_back", "manual"]
State = Literal["off", "starting", "following", "waiting", "training", "paused", "failed"]

_AGES = {"1d": 86400, "1h": 3600, "10m": 600, "now": 0}


class LearningMetrics(Collector):
    def __init__(
        self, labels: Mapping[str, str], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._labels, self._clock, self._started_at = labels, clock, clock()
        self.checkpoint: str | None = None
        self.swaps: dict[str, int] = dict.fromkeys(get_args(Outcome), 0)
        self.state: State = "off"
        self.errors = self.captured_tokens = self.trained_tokens = 0
        self.seconds = 0.0
        self._first_score = math.nan
        # Each score of the last day with its time, and the last one before that.
        self._scores: deque[tuple[float, float]] = deque()

    def record_score(self, acceptance_length: float) -> None:
        if not self._scores:
            self._first_score = acceptance_length
        self._scores.append((now := self._clock(), acceptance_length))
        while len(self._scores) > 1 and self._scores[1][0] < now - _AGES["1d"]:
            self._scores.popleft()

    def collect(self) -> Iterator[Metric]:
        gauge = partial(family, GaugeMetricFamily, self._labels)
        counter = partial(family, CounterMetricFamily, self._labels)
        in_use = {self.checkpoint: 1} if self.checkpoint else {}
        yield gauge("drafter_info", "1, with the hash of the weights.", in_use, by="checkpoint")
        text = "Changes of the drafter's weights, and candidates that were turned down."
        yield counter("drafter_swaps", text, self.swaps, by="outcome")
        states = {state: state == self.state for state in get_args(State)}
        yield gauge("learning_state", "1 for what the trainer is doing.", states, by="state")
        yield counter("learning_errors", "Failures of the trainer or a promotion.", self.errors)
        yield counter("learning_seconds", "Device time that the trainer took.", self.seconds)
        elapsed = 0 if self.state == "off" else self._clock() - self._started_at
        text = "The trainer's share of the time since the start."
        yield gauge("learning_share", text, ratio(self.seconds, elapsed))
        yield counter("learning_captured_tokens", "Tokens captured.", self.captured_tokens)
        yield counter("learning_trained_tokens", "Tokens of training steps.", self.trained_tokens)
        scores = {"first": self._first_score} | {n: self._score(age) for n, age in _AGES.items()}
        text = "The serving drafter's acceptance length on fresh requests, now and earlier."
        yield gauge("learning_acceptance_length", text, scores, by="at")

    def _score(self, age: float) -> float:
        then = self._clock() - age
        return next((score for at, score in reversed(self._scores) if at <= then), math.nan)
