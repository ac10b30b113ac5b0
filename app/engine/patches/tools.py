"""What a repair replaces. It is checked, so that a changed vLLM stops the start, not a request."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import vllm


def parameters(function: Callable[..., Any]) -> list[str]:
    return [name for name in inspect.signature(function).parameters if name != "self"]


def require(function: Callable[..., Any], first_parameters: str) -> None:
    expected = first_parameters.split()
    if parameters(function)[: len(expected)] != expected:
        raise RuntimeError(
            f"{function.__qualname__} has other parameters in vLLM {vllm.__version__} than "
            "Draftgate expects. Use a tested release of vLLM, or upgrade Draftgate."
        )


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    real = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, real)
