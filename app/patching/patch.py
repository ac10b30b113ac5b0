"""The declaration of a change to vLLM, and whether it fits the installed release.

Declarations import no vLLM. So the API process can check a worker's patch before anything loads,
and one test can check every supported release.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from drafters.releases import RELEASES, Release, installed_release, installed_version

from ..errors import DraftgateError
from .targets import NEWEST, OLDEST, Target, Version

logger = logging.getLogger(__name__)

Hook = Literal["scheduler", "worker", "speculator", "sampler"]


@dataclass(frozen=True)
class Patch:
    name: str
    # Without a safety patch, an answer, a limit or the log could be wrong, so the start stops.
    # Without a speed patch, the gateway warns and runs slower.
    kind: Literal["safety", "speed"]
    targets: Sequence[Target]
    since: Version = OLDEST
    until: Version = NEWEST
    # The part of vLLM that we subclass and hand in through a hook. None if vLLM has no hook, so
    # that something of its own must be replaced.
    hook: Hook | None = None
    # For a worker: the dotted name, within this package, of the subclass or else of the function
    # that applies the patch.
    code: str | None = None

    def is_for(self, release: Release) -> bool:
        return self.since <= release.number <= self.until

    def missing(self, release: Release, vllm: Path | None = None) -> list[str]:
        targets = (one for one in self.targets if one.since <= release.number <= one.until)
        return [what for target in targets for what in target.missing(vllm)]

    def obstacle(self) -> str | None:
        """Why the patch does not fit the installed vLLM, as a clause that follows "because"."""
        if missing := self.missing(installed_release()):
            version = installed_version()
            return f"the patch {self.name} needs {missing[0]}, and vLLM {version} lacks that"
        return None

    def applies(self) -> bool:
        return self.is_for(installed_release()) and self.obstacle() is None


def by_name(*patches: Patch) -> dict[str, Patch]:
    return {patch.name: patch for patch in patches}


def usable(patches: Iterable[Patch]) -> list[Patch]:
    """Those that fit the installed vLLM. A safety patch that does not fit stops the start."""
    fitting = []
    for patch in patches:
        if not patch.is_for(installed_release()):
            continue
        if (obstacle := patch.obstacle()) is None:
            fitting.append(patch)
        elif patch.kind == "speed":
            logger.warning("The gateway may be slower, because %s.", obstacle)
        else:
            raise DraftgateError(
                f"Draftgate cannot serve safely, because {obstacle}. "
                f"Use a vLLM from {RELEASES[0]} to {RELEASES[-1]}, or upgrade Draftgate."
            )
    return fitting
