"""Helpers for writing a patch or a subclass."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any


def parameters(function: Callable[..., Any]) -> list[str]:
    return [name for name in inspect.signature(function).parameters if name != "self"]


def extend(theirs: type, *ours: type) -> Any:
    """A subclass of `theirs` with our methods in front, for a base that only a config names."""
    return type(theirs.__name__, (*ours, theirs), {})


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    real = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, real)
