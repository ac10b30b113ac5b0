"""Acts on the differences between vLLM's releases, which `drafters.releases` lists."""

import importlib
from typing import Any

import vllm
from vllm.platforms import current_platform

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


def uses_v1_runner(config: Any) -> bool:
    """vLLM is asked, because neither the device nor the version decides it."""
    return not getattr(config, "use_v2_model_runner", True)


def drafts_late(config: Any) -> bool:
    """Whether a step's output arrives before its drafts are made: V2 copies it out first."""
    return not (uses_v1_runner(config) or current_platform.is_cpu())


def verified_counts(stats: Any) -> tuple[int, list[int]]:
    """Verified draft tokens, in all and by position."""
    if RELEASE.counts_verified_tokens and hasattr(stats, "num_verified_tokens_per_pos"):
        return stats.num_verified_tokens, stats.num_verified_tokens_per_pos
    return stats.num_draft_tokens, stats.num_draft_tokens_per_pos
