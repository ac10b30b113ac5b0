"""Which drafters the V1 runner can skip at K=0, and what the scheduler and the worker send.

Any other drafter builds its KV cache from the target's hidden states. Those are gone after the
step, so its cache could not be backfilled.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from ...patching.compat import uses_v1_runner
from ...speculation.platform import has_cacheless_drafter
from ...speculation.settings import SteeringSettings
from ..patches import PATCHES
from ..policy.early_stop import EarlyStopRule

# A shadow draft measures a skipped drafter's acceptance: in one pass, the drafter predicts between
# this many of the last tokens of an answer.
MIN_SHADOW_TOKENS, MAX_SHADOW_TOKENS = 8, 32


class DrafterCommand(NamedTuple):
    stop_rule: EarlyStopRule | None = None
    # The request for which to make a shadow draft.
    shadow_req_id: str | None = None


@dataclass
class DrafterReport:
    backfilled_tokens: int = 0
    shadow_hits: Sequence[bool] = ()
    failure: str | None = None
    # Only under a stop rule: by request, the drafter's probability for each token, as a bin.
    probability_bins: Mapping[str, Sequence[int]] | None = None
    lookup_failure: str | None = None


def can_skip(config: VllmConfig) -> bool:
    if SteeringSettings.of(config) is None or not uses_v1_runner(config):
        return False
    # Under async scheduling, V1 takes the next step's tokens from the drafter's inputs.
    if config.scheduler_config.async_scheduling:
        return False
    has_no_cache = config.speculative_config.method == "ngram" or has_cacheless_drafter(config)
    return has_no_cache or _can_backfill(config)


def backfills(config: VllmConfig) -> bool:
    """Whether the drafter is skipped, and has a KV cache that is then backfilled."""
    return can_skip(config) and _can_backfill(config) and PATCHES["skip_drafter_v1"].applies()


def _can_backfill(config: VllmConfig) -> bool:
    """Whether the drafter is a draft model whose KV cache can be rebuilt from the tokens."""
    speculative, target = config.speculative_config, config.model_config
    if speculative.method != "draft_model" or not current_platform.is_cpu():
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
