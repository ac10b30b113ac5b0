"""Which engines sample their drafts, and the seed that each of their requests needs for it."""

import copy
import secrets
from collections.abc import Mapping

from vllm import SamplingParams
from vllm.config import VllmConfig

_METHODS = ("mtp", "gemma4-mtp", "eagle", "eagle3", "dflash", "dflash2", "dspark", "draft-model")


def can_sample_drafts(config: VllmConfig, method: str, options: Mapping[str, object]) -> bool:
    """`options` are the keys of the speculative config that the deployment gives."""
    speculative = config.speculative_config
    if method not in _METHODS or "draft_sample_method" in options:
        return False
    return not (
        speculative.rejection_sample_method not in ("standard", "block")
        # These three have no logits over the target's tokens, or predict greedy drafts' acceptance.
        or speculative.use_local_argmax_reduction
        or getattr(speculative, "use_heterogeneous_vocab", False)
        or speculative.enable_adaptive_verification
        or getattr(config, "watermark_config", None)  # A watermark has its own draws.
    )


def with_seed(params: SamplingParams) -> SamplingParams:
    """With a seed, vLLM uses the same noise on every path, and again after a preemption."""
    if params.seed is not None or not params.temperature:
        return params
    params = copy.copy(params)  # Several prompts may share it.
    params.seed = secrets.randbits(62)
    return params
