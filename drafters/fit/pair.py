"""The types that the fit rules take and return."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from drafters.checkpoint.checkpoint import Checkpoint
from drafters.releases import RELEASES, Release

# An error means that the deployment will fail, change the output, or never draft a right token.
Level = Literal["error", "warning", "not checked", "ok"]
Findings = Iterator[tuple[Level, str]]


def is_on(value: object) -> bool:
    """Read a switch, which a file, a flag or a variable may give as text."""
    return str(value).lower() in ("true", "1")


@dataclass(frozen=True)
class Settings:
    """What the user set for K and the lookup. None leaves the choice to Draftgate."""

    k: int | Literal["auto"] | None = None
    max_k: int | None = None
    lookup: str | None = None
    max_width: int | None = None

    @property
    def fixed_k(self) -> int | None:
        return self.k if isinstance(self.k, int) else None

    @property
    def asks_for_lookup(self) -> bool:
        return self.lookup not in (None, "off")


@dataclass(frozen=True)
class Plan:
    """The parts of a deployment that the fit rules read."""

    target: str
    method: str | None = None
    drafter: str | None = None
    settings: Settings = Settings()
    # The K at which `auto` starts, if a preset gives one.
    start_k: int | None = None
    # The rest of vLLM's speculative config, and vLLM's engine options.
    options: Mapping[str, Any] = field(default_factory=dict)
    engine: Mapping[str, Any] = field(default_factory=dict, repr=False)
    environ: Mapping[str, str] = field(default_factory=dict, repr=False)
    # None stands for any hardware.
    platform: str | None = None
    release: Release = RELEASES[-1]

    def ranks(self, option: str) -> int | None:
        """The value of an option such as `tensor_parallel_size`, or None if it is malformed."""
        return whole_number(self.engine.get(option, 1))


def whole_number(value: object) -> int | None:
    return int(text) or None if (text := str(value)).isdecimal() and len(text) < 9 else None


@dataclass(frozen=True)
class Pair:
    plan: Plan
    target: Checkpoint
    # This is the target itself if the method has no checkpoint of its own.
    drafter: Checkpoint

    @property
    def built_in(self) -> bool:
        return self.drafter is self.target


Rule = Callable[[Pair], Findings]


@dataclass(frozen=True)
class Lengths:
    """The values of K that suit a drafter."""

    start: int | None
    # The largest K that the drafter was trained for.
    trained: int | None = None
    # vLLM accepts a K above this number only if K is a multiple of it.
    multiple_of: int = 1

    def __str__(self) -> str:
        if self.multiple_of > 1:
            return f"1 to {self.multiple_of}, or a multiple of {self.multiple_of}"
        return f"1 to {self.trained}" if self.trained else "1 or more"
