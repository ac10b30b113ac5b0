"""Acts on the differences between vLLM's releases, which `drafters.releases` lists."""

import importlib
from typing import Any

import vllm
from vllm.config import VllmConfig

from drafters.releases import RELEASES, nearest_release

from ..errors import DraftgateError
from .installation import HOW_TO_GET_VLLM

RELEASE = nearest_release(vllm.__version__)


def _command_line_modules() -> list[Any]:
    failures = []
    for release in (RELEASE, *RELEASES):  # A source build lies between two releases.
        try:
            return [importlib.import_module(name) for name in release.command_line_modules]
        except ImportError as error:
            failures.append(error)
    raise DraftgateError(
        f"vLLM {vllm.__version__} is too old, too new or incomplete ({failures[0]}). "
        + HOW_TO_GET_VLLM
    )


cli_args, _startup = _command_line_modules()
cli_env_setup = _startup.cli_env_setup


def uses_v1_runner(config: VllmConfig) -> bool:
    """vLLM is asked, because neither the device nor the version decides it."""
    return not getattr(config, "use_v2_model_runner", True)
