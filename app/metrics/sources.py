"""Where draft tokens came from, and how the lookup is doing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

SOURCES = ("model", "lookup", "prediction")


def by_source(model: int = 0) -> dict[str, int]:
    return dict.fromkeys(SOURCES, 0) | {"model": model}


@dataclass(frozen=True)
class Sources:
    active: bool = False
    errors: int = 0
    drafted: dict[str, int] = field(default_factory=by_source)
    accepted: dict[str, int] = field(default_factory=by_source)
    # Steps in which the lookup drafted and the drafter did not.
    spared_steps: int = 0

    @classmethod
    def summed(cls, engines: Sequence[Mapping[str, Any]]) -> "Sources":
        """Add up the `LookupPlanner.report` of each engine core."""
        return cls(
            active=all(engine["active"] for engine in engines),
            errors=sum(engine["errors"] for engine in engines),
            drafted={s: sum(engine["drafted"][s] for engine in engines) for s in SOURCES},
            accepted={s: sum(engine["accepted"][s] for engine in engines) for s in SOURCES},
            spared_steps=sum(engine["spared_steps"] for engine in engines),
        )
