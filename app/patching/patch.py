"""What a patch declares."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from drafters.releases import Release

from .targets import NEWEST, OLDEST, Target, Version


@dataclass(frozen=True)
class Patch:
    name: str
    process: Literal["API", "core", "worker"]
    # Without a safety patch, an answer, a limit or the log could be wrong, so the start stops.
    # Without a speed patch, the gateway warns and runs slower.
    kind: Literal["safety", "speed"]
    targets: Sequence[Target]
    since: Version = OLDEST
    until: Version = NEWEST
    # Its module under `engine`, if that is not the one of its name beside its declaration.
    module: str | None = None

    def is_for(self, release: Release) -> bool:
        return self.since <= release.number <= self.until

    def missing(self, release: Release, vllm: Path | None = None) -> list[str]:
        targets = (one for one in self.targets if one.since <= release.number <= one.until)
        return [what for target in targets for what in target.missing(vllm)]
