"""The simplest policy that could work: the real one is simulated against it."""

from collections import deque
from collections.abc import Sequence
from itertools import accumulate

from app.speculation.policy import Step

_TIME_GAIN, _ACCEPTANCE_GAIN = 0.1, 0.02
# A neighbour of the best K is tried for the first few steps of each period.
_EXPLORATION_PERIOD, _EXPLORATION_STEPS = 64, 4


class MovingAveragePolicy:
    """Moving averages of step time, by batch bucket and K, and of acceptance, by position.

    It times only steps with no prefill, and tries every K once in each bucket. It is not tuned.
    """

    def __init__(self, k_values: Sequence[int], start: int, drafts_late: bool) -> None:
        self._k_values, self._drafts_late = k_values, drafts_late
        self.num_spec_tokens = self._last_k = start
        self._seconds: dict[tuple[int, int], float] = {}
        self._survival = [0.7 ** (position + 1) for position in range(k_values[-1])]
        self._drafts_seen = [0] * k_values[-1]
        self._in_flight: deque[tuple[int, int]] = deque()
        self._num_steps, self._last_end = 0, 0.0

    def choose(self, batch: int, now: float) -> int:
        k = self._choose(batch.bit_length())
        self._in_flight.append((self._last_k, k))
        self._last_k, self._num_steps = k, self._num_steps + 1
        return k

    def observe(self, step: Step, now: float) -> None:
        verified_k, drafted_k = self._in_flight.popleft()
        seconds, self._last_end = now - self._last_end, now
        if (self._drafts_late or verified_k == drafted_k) and not step.prompt_tokens:
            key = (step.num_decode_reqs.bit_length(), verified_k)
            old = self._seconds.get(key, seconds)
            self._seconds[key] = old + _TIME_GAIN * (seconds - old)
        batch = step.num_decode_reqs
        for position, accepted in enumerate(step.accepted):
            self._drafts_seen[position] += batch
            gain = max(_ACCEPTANCE_GAIN, batch / (self._drafts_seen[position] + 4))
            self._survival[position] += gain * (accepted / batch - self._survival[position])

    def _choose(self, bucket: int) -> int:
        k_values = self._k_values
        if untimed := [k for k in k_values if (bucket, k) not in self._seconds]:
            return min(untimed, key=lambda k: abs(k - self.num_spec_tokens))
        tokens = list(accumulate(self._survival, initial=1.0))
        self.num_spec_tokens = max(k_values, key=lambda k: tokens[k] / self._seconds[bucket, k])
        period, phase = divmod(self._num_steps, _EXPLORATION_PERIOD)
        if phase >= _EXPLORATION_STEPS:
            return self.num_spec_tokens
        neighbour = k_values.index(self.num_spec_tokens) + (1 if period % 2 else -1)
        return k_values[min(max(neighbour, 0), len(k_values) - 1)]
