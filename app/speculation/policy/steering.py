"""One engine's K: chosen by the policy, pinned by the operator, or fixed after an error."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from ...engine_counters import EngineCounters
from .acceptance import AcceptanceModel
from .kalman import StepTimeFilter
from .policy import Policy
from .step import Step, StepCorrection

# If the lookup changes a step's time by more than this factor, the policy does not learn that time.
_MAX_TIME_RATIO = 1.6

# Makes a policy from the K values and the K to start at.
PolicyFactory = Callable[[Sequence[int], int], Policy]


class Steering:
    """Call `choose` as each step is scheduled, and `observe` as each ends, in the same order.

    Under async scheduling, several steps are in flight between the two calls. `k_values` rise
    from 0, and `fixed` is both the first K and the one to fall back on.
    """

    def __init__(
        self, k_values: Sequence[int], fixed: int, make_policy: PolicyFactory = Policy
    ) -> None:
        self.k_values, self.max_k, self._fixed = k_values, k_values[-1], fixed
        self._make_policy = make_policy
        self.policy = make_policy(k_values, fixed)
        self._pinned: int | None = None
        self._failure: str | None = None
        # The highest K that the KV cache has room for, and the last step's K before that limit.
        self.k_limit, self.wanted_k = self.max_k, fixed
        self._last_k = fixed
        # For each step: the K that it verifies, the K that it drafts, when it was scheduled, and
        # its context bucket.
        self._in_flight: deque[tuple[int, int, float, int]] = deque()
        self._last_end = -math.inf
        self._steps_by_k = [0] * (self.max_k + 1)
        self._errors = 0
        # The drafter's own drafts that were verified, and those whose first token was accepted.
        self._first_tokens = [0, 0]
        # The speed-up estimate is the second of these over the first.
        self._seconds = self._seconds_at_zero = 0.0
        self._busy_seconds = 0.0

    @property
    def num_spec_tokens(self) -> int:
        """The current K, which is in use except during an exploration."""
        if self._pinned is not None:
            return self._pinned
        return self._fixed if self._failure else self.policy.best_k

    @property
    def acceptance(self) -> AcceptanceModel:
        return self.policy.model.acceptance

    @property
    def context(self) -> int:
        """The bucket of the batch's mean context length."""
        return self.policy.model.step_time.context

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    @property
    def is_auto(self) -> bool:
        return self._pinned is None and not self._failure

    def pin(self, k: int | None) -> None:
        """None hands K back to the policy, or to a new policy if that one has failed."""
        self._pinned = k
        if k is None and self._failure:
            self._failure = None
            self.policy = self._make_policy(self.k_values, self._fixed)

    def fail(self, error: Exception) -> bool:
        """Fall back to the fixed K, and return whether this is the first error to cause that."""
        first, self._failure = self._failure is None, type(error).__name__
        self._errors += 1
        self._in_flight.clear()
        return first

    def set_context(self, mean_tokens: float) -> None:
        """Call this before `choose`, with the mean length of the step's requests."""
        if not self._failure:
            self.policy.model.set_context(mean_tokens)

    def choose(self, batch: int, now: float, planned_k: int | None = None) -> int:
        """The K of this step. A `planned_k` from the lookup's planner overrides the policy."""
        if self._failure:
            k = self.num_spec_tokens
        elif self._pinned is None and planned_k is None:
            k = self.policy.choose(batch)
        else:
            self.policy.select_bucket(batch)
            k = self._pinned or planned_k or 0
        self.wanted_k, k = k, min(k, self.k_limit)
        self._steps_by_k[k] += 1
        if not self._failure:
            self._in_flight.append((self._last_k, k, now, self.context))
        self._last_k = k
        return k

    def timed_k(self, verified_k: int, drafted_k: int) -> int:
        """The K whose drafting lies in the time between the last step's output and this one's.

        The runner returns a step's output before it makes that step's drafts. So the time includes
        the making of the drafts that this step verifies.
        """
        return verified_k

    def observe(self, step: Step, now: float, correction: StepCorrection | None = None) -> float:
        """Learn from the oldest step in flight. Return its seconds, or 0 if they are unknown."""
        if not self._in_flight:
            return 0
        verified_k, drafted_k, scheduled_at, context = self._in_flight.popleft()
        drafted_k = self.timed_k(verified_k, drafted_k)
        # Steps overlap, so each is timed from the end of the last. With no request decoding, the
        # engine may have stood idle since.
        start = self._last_end if step.num_decode_reqs else max(self._last_end, scheduled_at)
        seconds, self._last_end = now - start, now
        if seconds == math.inf:  # No step has ended before this one.
            return 0
        self._busy_seconds += seconds
        ratio, accepted, num_positions = correction or (1, sum(step.accepted), verified_k)
        if num_positions and step.verified:
            self._first_tokens[0] += step.verified[0]
            self._first_tokens[1] += step.accepted[0] if step.accepted else 0
        if context != self.context:
            return 0
        model = self.policy.model
        timed = seconds / ratio if 1 / _MAX_TIME_RATIO < ratio < _MAX_TIME_RATIO else 0
        model.observe(step, timed, verified_k, drafted_k, num_positions)
        self.policy.add_engine_time(step, seconds / ratio)
        if pair := model.compare_with_zero(step, verified_k, drafted_k, accepted):
            self._seconds += pair[0] * ratio
            self._seconds_at_zero += pair[1]
        return seconds

    def counters(self) -> EngineCounters:
        return {
            "num_spec_tokens": self.num_spec_tokens,
            "auto": self.is_auto,
            "steps": list(self._steps_by_k),
            "errors": self._errors,
            "first_tokens": list(self._first_tokens),
            "seconds": self._seconds,
            "seconds_at_zero": self._seconds_at_zero,
            "busy_seconds": self._busy_seconds,
        }

    def report(self) -> dict[str, Any]:
        """One entry of `engines` in the admin route's answer."""
        if self._pinned is not None:
            mode, reason = "pinned", f"K is pinned at {self._pinned}."
        elif self._failure:
            mode = "fallback"
            reason = (
                f"The policy failed with {self._failure}, so K is fixed. The log has the cause."
            )
        else:
            mode, reason = "auto", self.policy.reason()
        report = {"mode": mode, "num_speculative_tokens": self.num_spec_tokens, "reason": reason}
        if self._failure:  # The model's state may be what caused the error, so it is not read.
            return report | {"acceptance_by_position": [], "table": []}
        filters = self.policy.model.step_time.filters
        return report | {
            "acceptance_by_position": [round(share, 3) for share in self.acceptance.survival()],
            "table": [
                row for key in sorted(filters) for row in self._rows(filters[key], key.context)
            ],
        }

    def _rows(self, times: StepTimeFilter, context: int) -> list[dict[str, float]]:
        if not any(times.timed_steps):
            return []
        acceptance = self.policy.model.acceptance_by_context.get(context, self.acceptance)
        table = self.policy.model.predict(times, times.batch, acceptance)
        return [
            {
                "batch_size": times.batch,
                "context_tokens": context,
                "num_speculative_tokens": k,
                "timed_steps": times.timed_steps[index],
                "step_ms": round(1000 * table.seconds[index], 3),
                "tokens_per_step": round(acceptance.tokens_per_step[k], 3),
                "tokens_per_second": round(table.throughput[index], 2),
            }
            for index, k in enumerate(self.k_values)
        ]
