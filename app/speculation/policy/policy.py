"""At each step, choose the K with the highest expected throughput, or explore another."""

from collections.abc import Sequence

from .exploration import Exploration, Explorer
from .step import Step
from .throughput import ThroughputModel, ThroughputTable

# Another K must be this much faster, so that K does not flap between two that are level.
_SWITCH_MARGIN = 1.02
# After a change, K stays for at least this many steps.
_MIN_DWELL_STEPS = 4
# While K and the batch size are steady, throughput is predicted only once in this many steps.
_STEADY_PERIOD = 4


def k_values_up_to(max_k: int, graphs: bool = False) -> list[int]:
    """The K values that `auto` moves between.

    There are at most eight, since each takes time to learn, or six if each needs CUDA graphs.
    """
    if max_k <= (5 if graphs else 7):
        return list(range(max_k + 1))
    if graphs:
        # K + 1 is at each quarter of max K + 1, which is where published optima lie.
        first, *others = (round((max_k + 1) * quarter / 4) - 1 for quarter in (1, 2, 3, 4))
        return [0, 1, min(3, max(2, first)), *others]
    # Above 3, K + 1 grows geometrically.
    return [0, 1, 2, 3, *(round(4 * ((max_k + 1) / 4) ** (n / 4)) - 1 for n in (1, 2, 3, 4))]


class Policy:
    def __init__(
        self, k_values: Sequence[int], start: int, explorer: Explorer | None = None
    ) -> None:
        self._k_values = k_values
        self._explorer = explorer or Explorer(ThroughputModel(k_values))
        self.model = self._explorer.model
        # The index of the best K in the K values.
        self._best = min(range(len(k_values)), key=lambda index: abs(k_values[index] - start))
        self._exploration: Exploration | None = None
        self._table: ThroughputTable | None = None
        # The steps until K may change again. It goes on counting down below 0.
        self._dwell = 0
        # The steps and the seconds since the last prediction.
        self._steady_steps, self._engine_seconds = 0, 0.0

    @property
    def best_k(self) -> int:
        """The K that is in use, except during an exploration."""
        return self._k_values[self._best]

    @property
    def expected_throughput(self) -> float | None:
        """Tokens per second at the best K, or None if that is unknown or another K is in use."""
        if self._table is None or self._exploration is not None:
            return None
        return self._table.throughput[self._best]

    def add_engine_time(self, step: Step, seconds: float) -> None:
        """The exploration budgets are a share of this time."""
        if (times := self.model.step_time.current) is not None:
            # A far longer step with no prefill was a pause, which must not pay for exploration.
            limit = 2 * times.state[self._best]
            self._engine_seconds += seconds if step.prompt_tokens or seconds < limit else limit

    def expect_acceptance(self, first_rate: float | None) -> None:
        """Call this when the drafter's weights change. None means that the rate is unknown."""
        self.model.restart_acceptance(first_rate)
        if first_rate == 0:
            self._best = 0

    def select_bucket(self, batch: int) -> None:
        if self.model.step_time.select_bucket(batch):
            self._exploration, self._dwell = None, 0
            self._explorer.restart()

    def choose(self, batch: int) -> int:
        self.select_bucket(batch)
        if (times := self.model.step_time.current) is None:
            return self.best_k
        if self._is_steady(batch) and self._steady_steps < _STEADY_PERIOD - 1:
            self._steady_steps += 1
        elif self._exploration is None or not self._exploration.steps_left:
            step_seconds = times.state[self._best]
            self._explorer.advance(self._steady_steps + 1, self._engine_seconds, step_seconds)
            self._steady_steps, self._engine_seconds = 0, 0.0
            self._table = self.model.predict(times, batch, self.model.acceptance)
            self._dwell -= 1
            if (faster := self._faster_index(self._table)) is not None:
                self._best, self._dwell = faster, _MIN_DWELL_STEPS
                self._explorer.restart(self.best_k)
            self._exploration = self._explorer.next(self._table, self._best)
        if self._exploration is None:
            return self.best_k
        self._exploration.steps_left -= 1
        return self._exploration.k

    def reason(self) -> str:
        """Why K is what it is, for the operator."""
        if self._table is None:
            return f"No step has been timed yet, so K starts at {self.best_k}."
        rates, best = self._table.throughput, self._best
        other = max((i for i in range(len(rates)) if i != best), key=rates.__getitem__)
        text = (
            f"At a batch of {self._table.batch}, K={self.best_k} is expected to give "
            f"{rates[best]:.1f} tokens per second, and K={self._k_values[other]} to give "
            f"{rates[other]:.1f}."
        )
        if rates[other] > rates[best]:
            text += " That gain is not yet enough to change K."
        return f"{text} {self._exploration.reason}" if self._exploration else text

    def _is_steady(self, batch: int) -> bool:
        if self._table is None or self._exploration is not None or self._dwell > -_MIN_DWELL_STEPS:
            return False
        last = self._table.batch
        return abs(batch - last) <= last / 8 and not self._explorer.awaits_result

    def _faster_index(self, table: ThroughputTable) -> int | None:
        """The index of the K value to switch to now, if any."""
        fastest = max(table.throughput)
        if self._dwell > 0 or fastest < table.throughput[self._best] * _SWITCH_MARGIN:
            return None
        return table.throughput.index(fastest)
