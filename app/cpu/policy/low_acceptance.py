"""Find the requests whose drafts keep failing, so that the target need not verify theirs."""

from collections.abc import Mapping

from ...speculation.policy.kalman import TOKEN
from ...speculation.policy.steering import Steering

_DECAY = 0.9
# As a prior, each request is credited with this many drafts at the batch's acceptance rate.
_PRIOR_DRAFTS = 3


class LowAcceptanceFilter:
    def __init__(self, steering: Steering) -> None:
        self._steering = steering
        # By request, decayed counts of its drafts whose first token was accepted, and of all.
        self._counts: dict[str, tuple[float, float]] = {}

    def update(self, first_accepted: Mapping[str, bool | None]) -> set[str]:
        """Take a step's result for every request, and return those whose next draft to drop.

        None stands for no draft. The request's counts then only decay, so it is tried again later.
        """
        if self._steering.has_failed:
            self._counts = {}
        if not self._steering.is_auto:
            return set()
        old, self._counts = self._counts, {}
        for req_id, accepted in first_accepted.items():
            hits, drafts = old.get(req_id, (0, 0))
            drafted = accepted is not None
            self._counts[req_id] = (hits * _DECAY + bool(accepted), drafts * _DECAY + drafted)
        mean = self._steering.acceptance.first_rate_if_drafted
        # A request that does about as well as the batch keeps its drafts. If all do badly, K falls.
        min_rate = min(self.break_even(), 0.9 * mean)
        return {
            req_id
            for req_id, (hits, drafts) in self._counts.items()
            if hits + _PRIOR_DRAFTS * mean < min_rate * (drafts + _PRIOR_DRAFTS)
        }

    def break_even(self) -> float:
        """The acceptance rate at which a draft token pays to be verified, or 0 while exploring."""
        policy = self._steering.policy
        times, throughput = policy.model.step_time.current, policy.expected_throughput
        return 0 if times is None or throughput is None else times.state[TOKEN] * throughput
