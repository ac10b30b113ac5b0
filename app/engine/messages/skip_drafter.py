"""Which drafters do not run at all at K=0, and what the scheduler and the worker tell each other.

The others read the target's hidden states into a cache. Those states are gone after the step, so
the drafter could never make up for a step that it had missed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from ..compat import uses_v1_runner

# Attributes that ride on vLLM's `SchedulerOutput` and `ModelRunnerOutput`.
AUDITION = "draftgate_audition"
STOP = "draftgate_stop"
REPORT = "draftgate_report"
# The fewest and the most tokens that a drafter is asked to guess.
MIN_GUESSES, MAX_GUESSES = 8, 32


@dataclass
class Report:
    read_tokens: int = 0
    guesses: Sequence[bool] = ()
    failure: str | None = None
    # Where the drafter could stop early: by request, its probability for each token, in tenths.
    tenths: Mapping[str, Sequence[int]] | None = None
    lookup_failure: str | None = None


def backfills(config: VllmConfig) -> bool:
    """A draft model needs only the tokens, so it can read them later."""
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


def skips_drafter(config: VllmConfig) -> bool:
    speculative = config.speculative_config
    # Gemma 4's assistant reads the target's cache, and has none.
    checkpoint = getattr(speculative.draft_model_config, "hf_config", None)
    cacheless = getattr(checkpoint, "model_type", None) == "gemma4_mtp"
    if not uses_v1_runner(config):
        return cacheless
    # Under asynchronous scheduling, V1 takes the next step's tokens from the drafter's inputs.
    if config.scheduler_config.async_scheduling:
        return False
    return cacheless or speculative.method == "ngram" or backfills(config)
