"""What each drafting method is and needs. A module here that defines `METHOD` is one method."""

import importlib
import pkgutil
from functools import cache

from drafters.base import DrafterError, Method, fold
from drafters.checkpoint.checkpoint import HfConfig

__all__ = ["DrafterError", "Method", "find", "identify", "is_known", "methods", "recognise"]


@cache
def methods() -> tuple[Method, ...]:
    names = (module.name for module in pkgutil.iter_modules(__path__))
    modules = (importlib.import_module(f"{__name__}.{name}") for name in names)
    return tuple(module.METHOD for module in modules if hasattr(module, "METHOD"))


def is_known(method: Method) -> bool:
    return method in methods()


def find(spelling: str) -> Method:
    """Find a method by Draftgate's name or by vLLM's. An unknown name is left to vLLM."""
    name = fold(spelling)
    matches = [method for method in methods() if method.answers_to(name)]
    if matches:
        return next((method for method in matches if method.name == name), matches[0])
    return Method(
        name=name,
        vllm_name=name.replace("-", "_"),
        summary="Passed to vLLM as it is.",
        checkpoint="optional",
        default_tokens=None,
    )


def recognise(drafter: HfConfig) -> Method | None:
    """The method that a drafter's checkpoint is for, if its config leaves no doubt."""
    matches = [method for method in methods() if method.recognises(drafter)]
    return matches[0] if len(matches) == 1 else None


def identify(vllm_name: str, drafter: HfConfig) -> Method:
    """The method that an engine runs. vLLM has one name for two of ours, as with `mtp`."""
    usual = find(vllm_name)
    others = (method for method in methods() if method.vllm_name == vllm_name and method != usual)
    return next((method for method in others if method.recognises(drafter)), usual)
