"""What `draftgate status` says of a gateway's trainer."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

_STATES = {
    "off": "off",
    "starting": "starting",
    "following": "following another replica",
    "waiting": "waiting for traffic",
    "training": "training",
    "paused": "paused, because it has stopped gaining",
    "failed": "failed",
}
_TIMES = {
    "first": "at first",
    "1d": "a day ago",
    "1h": "an hour ago",
    "10m": "10 minutes ago",
    "now": "now",
}
_OUTCOMES = ("promoted", "rejected", "rolled_back", "manual")


@dataclass(frozen=True)
class Learning:
    """The figures cover the time since the gateway started."""

    state: str
    share: float | None
    acceptance_length: dict[str, float | None]
    errors: int

    @classmethod
    def of(cls, gauges: Mapping[str, float], counters: Mapping[str, float]) -> "Learning | None":
        """Return None unless the gateway learns."""
        if (state := label_of("learning_state", gauges)) in (None, "off"):
            return None
        return cls(
            state=str(state),
            share=_known(gauges.get("learning_share")),
            acceptance_length={
                at: _known(gauges.get(f"learning_acceptance_length/{at}")) for at in _TIMES
            },
            errors=int(counters.get("learning_errors", 0)),
        )

    def lines(self) -> list[str]:
        state = f"Learning: {_STATES.get(self.state, self.state)}."
        if self.share is not None:
            state += f" The trainer has taken {self.share:.1%} of the time."
        if self.errors:
            state += f" It has had {self.errors} error{'s' * (self.errors > 1)}."
        scores = [f"{_TIMES[at]} {n:.2f}" for at, n in self.acceptance_length.items() if n]
        return [state, f"Learnt:   acceptance length {', '.join(scores)}"] if scores else [state]


def label_of(name: str, gauges: Mapping[str, float]) -> str | None:
    """The label of the one series of this gauge that reads 1."""
    chosen = (key for key, value in gauges.items() if key.startswith(f"{name}/") and value == 1)
    return next((key.partition("/")[2] for key in chosen), None)


def swaps_in(counters: Mapping[str, float]) -> dict[str, int]:
    return {outcome: int(counters.get(f"drafter_swaps/{outcome}", 0)) for outcome in _OUTCOMES}


def awaits_promotion(gauges: Mapping[str, float], counters: Mapping[str, float]) -> bool:
    """Whether a gateway learns and still has its first weights, which may be a new head's."""
    swaps = swaps_in(counters)
    unchanged = swaps["promoted"] <= swaps["rolled_back"] and not swaps["manual"]
    return unchanged and Learning.of(gauges, counters) is not None


def _known(value: float | None) -> float | None:
    """JSON has no NaN."""
    return round(value, 3) if value is not None and math.isfinite(value) else None
