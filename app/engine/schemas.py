"""Change how pydantic validates vLLM's classes, which offer no setting for it."""

from collections.abc import Callable
from typing import Any

_NOT_SCHEMAS = ("metadata", "serialization", "default")


def rewritten(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """A copy of a core schema, with `change` applied to each of its parts."""
    if type(schema) in (list, tuple):
        return type(schema)(rewritten(part, change) for part in schema)
    if not isinstance(schema, dict):
        return schema
    return change({k: v if k in _NOT_SCHEMAS else rewritten(v, change) for k, v in schema.items()})
