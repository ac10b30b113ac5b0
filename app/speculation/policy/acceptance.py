"""The acceptance rate at each draft position, and from it the acceptance length at each K.

Each rate is a running mean whose weight decays, which makes it a scalar Kalman filter. A weight is
the number of drafts that the evidence is worth.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, repeat, zip_longest
from operator import sub

# How fast the weights decay in each step. At K=0 acceptance goes unobserved, so they decay faster,
# and fastest at the first position, which is where a change of workload will show.
_DECAY = 1e-4
_DECAY_UNOBSERVED = 1e-2
_MIN_WEIGHT = 3
_PRIOR_RATE = 0.7
# The weight of each position's rate as a prior for the next position's.
_PRIOR_WEIGHT = 4
# If recent steps are this far from the long-run rate, the workload has changed.
_CHANGE_SIGMAS = 3.5
_MAX_PENDING_STEPS = 6


class AcceptanceModel:
    """A draft that was asked for and not made counts as rejected. That is common with `ngram`."""

    def __init__(self, max_k: int) -> None:
        # By position, the probability that its token is accepted if all before it were.
        self._rates = [_PRIOR_RATE] * max_k
        self._weights = [0.0] * max_k
        self._weights[0] = _MIN_WEIGHT
        # By position, the share of requests whose draft is long enough to reach it.
        self._offered = [1.0] * max_k
        # A decaying sum of the prediction errors at the first position, and its variance.
        self._excess = self._excess_variance = 0.0
        # The steps that have not been learnt from yet. All of them had the same K.
        self._pending: list[tuple[int, Sequence[int], Sequence[int]]] = []
        self._pending_k = 0
        self.unobserved_steps = 0
        self._derive()

    def observe(
        self, k: int, num_reqs: int, verified: Sequence[int], accepted: Sequence[int]
    ) -> None:
        if not k:
            if self._pending:
                self._update(0)
            self.unobserved_steps += 1
            return
        gap_decay = _DECAY_UNOBSERVED * max(0, self.unobserved_steps - 8)
        self.unobserved_steps = 0
        changed = self._has_changed(num_reqs, accepted[0] if accepted else 0)
        if self._pending and (changed or gap_decay or k != self._pending_k):
            self._update(0)
        self._pending_k = k
        self._pending.append((num_reqs, verified, accepted))
        # With much evidence one step changes little, so several steps share one update.
        max_pending = min(_MAX_PENDING_STEPS, self._weights[0] / 16)
        if changed or gap_decay or len(self._pending) >= max_pending:
            self._update(gap_decay, changed)

    def restart(self, first_rate: float | None) -> None:
        """The drafter has changed, so the old evidence is worth no more than a prior."""
        self._pending.clear()
        self._weights = [_MIN_WEIGHT] + [0.0] * (len(self._weights) - 1)
        self._rates[0] = _PRIOR_RATE if first_rate is None else first_rate
        self._excess = self._excess_variance = 0.0
        self._derive()

    def survival(self) -> list[float]:
        """By position, the probability that the drafter's draft is accepted at least that far."""
        return list(map(sub, self.tokens_per_step[1:], self.tokens_per_step))

    def survival_if_drafted(self) -> list[float]:
        """`survival` for a draft that exists, leaving out the steps in which none was made."""
        survival = self.survival()
        scale = self.first_rate_if_drafted / max(survival[0], 1e-9)
        return [share * scale for share in survival]

    @property
    def first_rate_if_drafted(self) -> float:
        return min(1, self.rates[0] / max(self.widths[1], 0.01))

    def log_ratio_variance(self, one_k: int, other_k: int) -> float:
        """The variance of the log of the ratio between the acceptance lengths at two K values."""
        tokens = self.tokens_per_step
        fewer, more = sorted((tokens[one_k], tokens[other_k]))
        total = 0.0
        for before, rate, weight in zip(tokens, self.rates, self._weights, strict=False):
            if before >= more:
                break
            sensitivity = (before / fewer if before < fewer else 1) - before / more
            odds = (1.02 - rate) / (rate if rate > 0.05 else 0.05)
            total += sensitivity * sensitivity * odds / (weight + _PRIOR_WEIGHT)
        return total

    def _has_changed(self, num_reqs: int, num_accepted: int) -> bool:
        """Whether the last ten or so steps are too far from the long-run rate to be chance."""
        rate = self._rates[0]
        self._excess = 0.9 * self._excess + num_accepted - rate * num_reqs
        self._excess_variance = 0.81 * self._excess_variance + num_reqs * (rate * (1 - rate) + 0.04)
        if self._excess**2 < _CHANGE_SIGMAS**2 * self._excess_variance:
            return False
        self._excess = 0
        return True

    def _update(self, gap_decay: float, changed: bool = False) -> None:
        """Decay the old evidence, and then add that of the pending steps."""
        decay = 1 / _MIN_WEIGHT if changed else _DECAY * len(self._pending) + gap_decay / 20
        weights = self._weights = [weight / (1 + weight * decay) for weight in self._weights]
        weights[0] = max(weights[0] / (1 + weights[0] * gap_decay), _MIN_WEIGHT)

        sizes, verified, accepted = zip(*self._pending, strict=True)
        self._pending.clear()
        rates, offered, num_reqs = self._rates, self._offered, sum(sizes)
        num_reached, gain = num_reqs, num_reqs / (num_reqs + 16)
        counts = zip(range(self._pending_k), _totals(verified), _totals(accepted), strict=False)
        for position, num_verified, num_accepted in counts:
            offered[position] += (num_verified / num_reqs - offered[position]) * gain
            if num_reached:
                weights[position] += num_reached
                error = num_accepted - rates[position] * num_reached
                rates[position] += error / weights[position]
                num_reached = num_accepted
        self._derive()

    def _derive(self) -> None:
        rates, tokens, widths = [], [1.0], [0.0]
        rate, survival, share = self._rates[0], 1.0, 1.0
        for raw, weight, offered in zip(self._rates, self._weights, self._offered, strict=True):
            rate = (raw * weight + rate * _PRIOR_WEIGHT) / (weight + _PRIOR_WEIGHT)
            survival *= rate
            if offered < share:
                share = offered
            rates.append(rate)
            tokens.append(tokens[-1] + survival)
            widths.append(widths[-1] + share)
            if len(rates) == 1:  # The next position is reached only where a draft was made.
                rate = min(1, rate / max(share, 0.01))
        # By position, the acceptance rate after it has been shrunk towards the one before it.
        self.rates = rates
        # By K, the acceptance length, and the mean number of draft tokens that a request verifies.
        self.tokens_per_step, self.widths = tokens, widths


def _totals(steps: Sequence[Sequence[int]]) -> Iterator[int]:
    """The steps' counts summed by position, followed by endless zeros."""
    return chain(map(sum, zip_longest(*steps, fillvalue=0)), repeat(0))
