"""At each step, choose the K with the highest expected throughput, or explore another."""

from collections.abc import Sequence

from .exploration import Exploration, Explorer
from .step import Step
from .throughput import ThroughputModel, ThroughputTable

# Another K must be this much faster, so that K does not flap between two that are level.
_SWITCH_MARGIN = 1.02
_MIN_DWELL_STEPS = 4
# While K and the batch size are steady, throughput is predicted only once in this many steps.
_STEADY_PERIOD = 4


class Policy:
    def __init__(
        self, choices: Sequence[int], start: int, explorer: Explorer | None = None
    ) -> None:
        self._choices = choices
        self._explorer = explorer or Explorer(ThroughputModel(choices))
        self.model = self._explorer.model
        # An index into the choices.
        self._best = min(range(len(choices)), key=lambda index: abs(choices[index] - start))
        self._exploration: Exploration | None = None
        self._table: ThroughputTable | None = None
        self._dwell = self._steady_steps = 0
        self._engine_seconds = 0.0

    @property
    def num_spec_tokens(self) -> int:
        """The best K, which is in use except during an exploration."""
        return self._choices[self._best]

    @property
    def expected_throughput(self) -> float | None:
        """Tokens per second at the best K. None if that is unknown, or another K is in use."""
        if self._table is None or self._exploration is not None:
            return None
        return self._table.rates[self._best]

    def add_engine_time(self, step: Step, seconds: float) -> None:
        """The exploration budgets are a share of this time."""
        if (times := self.model.step_time.current) is not None:
            # A far longer step with no prefill was a pause, which must not pay for exploration.
            limit = 2 * times.full_step_seconds(self._best)
            self._engine_seconds += seconds if step.prompt_tokens or seconds < limit else limit

    def select_bucket(self, batch: int) -> None:
        if self.model.step_time.select_bucket(batch):
            self._exploration, self._dwell = None, 0
            self._explorer.restart()

    def choose(self, batch: int) -> int:
        self.select_bucket(batch)
        if (times := self.model.step_time.current) is None:
            return self.num_spec_tokens
        if self._is_steady(batch) and self._steady_steps < _STEADY_PERIOD - 1:
            self._steady_steps += 1
        elif self._exploration is None or not self._exploration.steps_left:
            step_seconds = times.full_step_seconds(self._best)
            self._explorer.advance(self._steady_steps + 1, self._engine_seconds, step_seconds)
            self._steady_steps, self._engine_seconds = 0, 0.0
            self._table, self._dwell = self.model.predict(times, batch), self._dwell - 1
            if (faster := self._faster_choice(self._table)) is not None:
                self._best, self._dwell = faster, _MIN_DWELL_STEPS
                self._explorer.restart(self.num_spec_tokens)
            self._exploration = self._explorer.next(self._table, self._best)
        if self._exploration is None:
            return self.num_spec_tokens
        self._exploration.steps_left -= 1
        return self._exploration.num_spec_tokens

    def reason(self) -> str:
        if self._table is None:
            return f"No step has been timed yet, so K starts at {self.num_spec_tokens}."
        rates, best = self._table.rates, self._best
        other = max((i for i in range(len(rates)) if i != best), key=rates.__getitem__)
        text = (
            f"At a batch of {self._table.batch}, K={self.num_spec_tokens} is expected to give "
            f"{rates[best]:.1f} tokens per second, and K={self._choices[other]} {rates[other]:.1f}."
        )
        if rates[other] > rates[best]:
            text += " That is not yet enough to move."
        if (exploration := self._exploration) is not None:
            text += f" {exploration.subject} is being tried, because {exploration.reason}."
        return text

    def _is_steady(self, batch: int) -> bool:
        if self._table is None or self._exploration is not None or self._dwell > -_MIN_DWELL_STEPS:
            return False
        last = self._table.batch
        return abs(batch - last) <= last / 8 and not self._explorer.awaits_result

    def _faster_choice(self, table: ThroughputTable) -> int | None:
        """The index to switch to now, if any."""
        fastest = max(table.rates)
        if self._dwell > 0 or fastest < table.rates[self._best] * _SWITCH_MARGIN:
            return None
        return table.rates.index(fastest)
