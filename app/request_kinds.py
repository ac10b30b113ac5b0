"""The kinds of request that gain differently from drafting. A request has the first that fits."""

from collections.abc import Mapping
from typing import Any

KINDS = ("prediction", "tools", "schema", "sampled", "greedy")


def declared_kind(body: Mapping[str, Any]) -> str | None:
    """The two kinds that the engine's sampling parameters do not show."""
    if body.get("prediction"):
        return "prediction"
    return "tools" if body.get("tools") and body.get("tool_choice") != "none" else None


def sampling_kind(is_structured: bool, temperature: object) -> str:
    """A temperature of None is the server's default, which samples for nearly every model."""
    return "schema" if is_structured else "greedy" if temperature == 0 else "sampled"
