"""Every difference between the vLLM versions that Draftgate knows."""

import re
from typing import Any

import vllm

from app.engine.installation import HOW_TO_GET_VLLM
from app.errors import DraftgateError

__all__ = ["VERSION", "cli_args", "cli_env_setup", "has_cpu_sampler_faults", "verified_counts"]

VERSION = tuple(int(part) for part in re.findall(r"\d+", vllm.__version__)[:2])

# Source builds report all kinds of versions, so what can be imported decides.
try:
    from vllm.entrypoints.common import cli_args
    from vllm.entrypoints.common.startup import cli_env_setup
except ImportError:
    try:  # 0.32
        from vllm.entrypoints.launchers import cli_args
        from vllm.entrypoints.serve.utils.api_utils import cli_env_setup
    except ImportError as error:
        raise DraftgateError(
            f"vLLM {vllm.__version__} is too old or incomplete ({error}). {HOW_TO_GET_VLLM}"
        ) from error


def has_cpu_sampler_faults(version: tuple[int, ...], *, cpu: bool, triton: bool, v2: bool) -> bool:
    """Both faults are in what the V1 runner falls back to without Triton. 0.34 drops V1."""
    return cpu and not triton and not v2 and version in ((0, 32), (0, 33))


def verified_counts(stats: Any) -> tuple[int, list[int]]:
    """Verified draft tokens, in all and by position. 0.35 may verify fewer than it drafted."""
    if hasattr(stats, "num_verified_tokens_per_pos"):
        return stats.num_verified_tokens, stats.num_verified_tokens_per_pos
    return stats.num_draft_tokens, stats.num_draft_tokens_per_pos
