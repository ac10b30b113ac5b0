"""Which drafters do not run at all at K=0, and what the scheduler and the worker tell each other.

Every other drafter builds its KV cache from the target's hidden states. Those are gone after the
step, so the cache could not be backfilled.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from ..patching import registry
from ..patching.compat import uses_v1_runner

# Attributes that we add to vLLM's `SchedulerOutput` and `ModelRunnerOutput`.
SHADOW_REQ_ID = "draftgate_shadow_req_id"
STOP_RULE = "draftgate_stop_rule"
REPORT = "draftgate_report"
# How many tokens of an answer a shadow draft predicts.
MIN_SHADOW_TOKENS, MAX_SHADOW_TOKENS = 8, 32


@dataclass
class DrafterReport:
    backfilled_tokens: int = 0
    shadow_hits: Sequence[bool] = ()
    failure: str | None = None
    # Only under a stop rule: by request, the drafter's probability for each token, as a bin.
    probability_bins: Mapping[str, Sequence[int]] | None = None
    lookup_failure: str | None = None


def skips_drafter(config: VllmConfig) -> bool:
    """Whether a steered engine skips its drafter at K=0."""
    patch = wanted_patch(config)
    return patch is not None and registry.applies(patch)


def backfills(config: VllmConfig) -> bool:
    """Whether the drafter is skipped, and has a KV cache that is then backfilled."""
    return _can_backfill(config) and skips_drafter(config)


def wanted_patch(config: VllmConfig) -> str | None:
    """The patch that would skip this drafter. The installed vLLM may lack its targets."""
    speculative = config.speculative_config
    # Gemma 4's assistant reads the target's KV cache, and has none of its own.
    checkpoint = getattr(speculative.draft_model_config, "hf_config", None)
    cacheless = getattr(checkpoint, "model_type", None) == "gemma4_mtp"
    if not uses_v1_runner(config):
        return "skip_drafter_gemma4" if cacheless else None
    # Under asynchronous scheduling, V1 takes the next step's tokens from the drafter's inputs.
    if config.scheduler_config.async_scheduling:
        return None
    can_skip = cacheless or speculative.method == "ngram" or _can_backfill(config)
    return "skip_drafter_v1" if can_skip else None


def _can_backfill(config: VllmConfig) -> bool:
    """Whether the drafter is a draft model whose KV cache can be rebuilt from the tokens."""
    speculative, target = config.speculative_config, config.model_config
    if not (
        speculative.method == "draft_model" and uses_v1_runner(config) and current_platform.is_cpu()
    ):
        return False
    return not (
        speculative.use_heterogeneous_vocab
        or target.enable_prompt_embeds
        or config.kv_transfer_config
        or any(
            model.is_multimodal_model or model.is_hybrid or model.get_sliding_window()
            for model in (target, speculative.draft_model_config)
        )
    )
