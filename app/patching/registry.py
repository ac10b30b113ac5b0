"""Whether a patch of the speculation package fits the installed vLLM."""

from ..speculation.patches import PATCHES


def obstacle(name: str) -> str | None:
    return PATCHES["lookup" if name == "lookup_v2" else name].obstacle()
