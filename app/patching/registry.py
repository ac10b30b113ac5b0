"""All patches, and whether each can apply to the installed vLLM."""

import logging
from collections.abc import Iterable
from functools import cache

from drafters.releases import RELEASES, Release, installed_version, nearest_release

from ..cpu import patches as cpu
from ..engine import patches as frontend
from ..errors import DraftgateError
from ..speculation import hooks

logger = logging.getLogger(__name__)

_PACKAGES = (frontend, hooks, cpu)
PATCHES = {patch.name: patch for package in _PACKAGES for patch in package.PATCHES}


@cache
def obstacle(name: str) -> str | None:
    """Why the patch cannot apply, as a clause."""
    if missing := PATCHES[name].missing(_release()):
        return f"the patch {name} needs {missing[0]}, and vLLM {installed_version()} lacks that"
    return None


def applies(name: str) -> bool:
    return PATCHES[name].is_for(_release()) and obstacle(name) is None


def checked(names: Iterable[str]) -> list[str]:
    """The patches to apply. Without its targets, a safety patch raises and a speed patch warns."""
    names = [name for name in names if PATCHES[name].is_for(_release())]
    for name in filter(obstacle, names):
        if PATCHES[name].kind == "safety":
            raise DraftgateError(
                f"Draftgate cannot serve safely, because {obstacle(name)}. "
                f"Use a vLLM from {RELEASES[0]} to {RELEASES[-1]}, or upgrade Draftgate."
            )
        logger.warning("The gateway may be slower, because %s.", obstacle(name))
    return list(filter(applies, names))


def check_unconditional() -> None:
    """The safety patches outside the workers apply to every deployment."""
    checked(n for n, one in PATCHES.items() if one.kind == "safety" and one.process != "worker")


def _release() -> Release:
    return nearest_release(installed_version() or "")
