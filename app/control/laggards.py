"""Requests whose drafts keep failing. Theirs are dropped before the target spends time on them."""

from collections.abc import Mapping

# In drafts: how many are remembered, and how many of the usual kind every request is credited with.
_MEMORY = 0.9
_PRIOR = 3


class Laggards:
    def __init__(self) -> None:
        # For each request: recent drafts whose first token was accepted, and all recent drafts.
        self._records: dict[str, tuple[float, float]] = {}

    def observe(self, outcomes: Mapping[str, bool | None]) -> None:
        """Every request of a step. None if it had no draft, which lets its record fade."""
        old, self._records = self._records, {}
        for name, accepted in outcomes.items():
            passed, tried = old.get(name, (0, 0))
            if accepted is None:
                self._records[name] = (passed * _MEMORY, tried * _MEMORY)
            else:
                self._records[name] = (passed * _MEMORY + accepted, tried * _MEMORY + 1)

    def below(self, break_even: float, usual: float) -> set[str]:
        """`usual` is the acceptance of all requests together. One that does as well is spared."""
        least = min(break_even, 0.9 * usual)
        return {
            name
            for name, (passed, tried) in self._records.items()
            if passed + _PRIOR * usual < least * (tried + _PRIOR)
        }
