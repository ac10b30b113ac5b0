"""A token bucket for a limit per minute.

A request's cost is known only as it ends, so the bucket takes refunds and debts. Rate-limit
libraries only take a cost that is known beforehand.
"""

from time import monotonic


class Bucket:
    def __init__(self, per_minute: int) -> None:
        self.per_minute = per_minute
        # What is missing, and not what is left, so that a new limit applies at once.
        self._missing = 0.0
        self._refilled_at = monotonic()

    def level(self) -> tuple[int, float]:
        """What it holds, and the seconds until it is full."""
        missing = self._refill()
        return max(0, int(self.per_minute - missing)), 60 * missing / self.per_minute

    def take(self, amount: int) -> None:
        """A negative amount is a refund."""
        self._missing = max(0.0, self._refill() + amount)

    def seconds_until(self, amount: int) -> float:
        """Until it holds this amount, or is full."""
        short = self._refill() - max(0, self.per_minute - amount)
        return max(0.0, 60 * short / self.per_minute)

    def _refill(self) -> float:
        before, self._refilled_at = self._refilled_at, monotonic()
        self._missing = max(
            0.0, self._missing - (self._refilled_at - before) * self.per_minute / 60
        )
        return self._missing
