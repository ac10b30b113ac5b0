"""What a rule is given, and what it says."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from drafters.checkpoint.checkpoint import Checkpoint
from drafters.releases import RELEASES, Release

# error: it will fail, change the output, or never draft a right token. warning: it is doubtful.
Level = Literal["error", "warning", "not checked", "ok"]
Findings = Iterator[tuple[Level, str]]


@dataclass(frozen=True)
class Plan:
    """A deployment, as far as the fit depends on it."""

    target: str
    method: str | None = None
    drafter: str | None = None
    # A fixed K, whether `auto` was asked for by name, and the ceiling for it.
    tokens: int | None = None
    auto: bool = False
    ceiling: int | None = None
    # The rest of vLLM's speculative config, and some of its engine options.
    options: Mapping[str, Any] = field(default_factory=dict)
    engine: Mapping[str, Any] = field(default_factory=dict, repr=False)
    environ: Mapping[str, str] = field(default_factory=dict, repr=False)
    platform: str | None = None
    release: Release = RELEASES[-1]
    # The lookup's mode and its widest draft, if they were stated.
    lookup: str | None = None
    width: int | None = None
    # Where `auto` starts, if not at the method's own K.
    start: int | None = None


@dataclass(frozen=True)
class Pair:
    plan: Plan
    target: Checkpoint
    # The target itself, if the method has no checkpoint of its own.
    drafter: Checkpoint

    @property
    def built_in(self) -> bool:
        return self.drafter is self.target


Rule = Callable[[Pair], Findings]


@dataclass(frozen=True)
class Lengths:
    """The values of K that suit a pair."""

    start: int | None
    # The longest draft that it was trained for.
    trained: int | None = None
    # Above this, vLLM takes only its multiples.
    multiple_of: int = 1

    def __str__(self) -> str:
        if self.multiple_of > 1:
            return f"1 to {self.multiple_of}, or a multiple of {self.multiple_of}"
        return f"1 to {self.trained}" if self.trained else "1 or more"
