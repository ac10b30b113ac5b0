"""Decide whether the lookup runs, and which widths vLLM is built for."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.platforms import current_platform

import drafters
from drafters.fit import lookup

from ...config import Deployment
from ...config.fallback import Default
from ...errors import UsageError
from ...patching import registry
from ...patching.compat import uses_v1_runner
from ..messages import LookupSettings
from .drafter import RunningDrafter
from .steering import FAILED_TO_START, Steered, Unsteered, lora_budget

logger = logging.getLogger(__name__)

# An extra width, where the widest is far above the depth.
_MIDDLE_WIDTH = 15


@dataclass(frozen=True)
class NoLookup:
    # A clause that follows "because".
    reason: str


def plan_lookup(
    deployment: Deployment,
    config: VllmConfig,
    running: RunningDrafter,
    plan: Steered | Unsteered,
    dropped: Sequence[Default],
) -> LookupSettings | NoLookup:
    drafter, where = deployment.drafter, deployment.origin("drafter", "lookup")
    if config.speculative_config is None:
        if drafter.asks_for_lookup:
            raise UsageError(f"{where}: {lookup.NEEDS_DRAFTER}")
        return NoLookup("there is no drafter")
    if "lookup" in dropped:
        return NoLookup(FAILED_TO_START)
    mode = lookup.mode(drafter.lookup, drafter.fixed_tokens)
    if mode == "off":
        return NoLookup(
            "it is set to off" if drafter.lookup else "that is the default with a stated K"
        )

    def off(reason: str, level: int = logging.INFO) -> NoLookup:
        if drafter.asks_for_lookup:
            raise UsageError(f"{where}: {lookup.refusal(reason)}")
        logger.log(level, "The lookup is off, because %s.", reason)
        return NoLookup(reason)

    if isinstance(plan, Unsteered):
        return off(plan.reason)
    depth = plan.choices[-1]
    method = drafters.find(running.method)
    setup = _setup(method, config, depth, drafter.max_lookup_tokens)
    if reason := lookup.obstacle(setup):
        return off(reason)
    if not setup.v1_runner and (reason := registry.obstacle("lookup_v2")):
        return off(reason, logging.WARNING)
    widest, reason = lookup.widest(setup)
    if reason:
        logger.info("The lookup drafts at most %d tokens, because %s.", widest, reason)
    middle = [_MIDDLE_WIDTH] if depth < _MIDDLE_WIDTH < widest else []
    return LookupSettings(
        shared=mode == "shared",
        depth=depth,
        widths=sorted({*plan.choices, *middle, widest}),
        with_fixed_k=drafter.asks_for_lookup,
        drafts_a_block=method.drafts_a_block,
    )


def _setup(
    method: drafters.Method, config: VllmConfig, depth: int, width: int | None
) -> lookup.LookupSetup:
    speculative, target, scheduler = (
        config.speculative_config,
        config.model_config,
        config.scheduler_config,
    )
    # For a method with no checkpoint, vLLM puts the target's config here.
    drafter = None if method.checkpoint == "never" else speculative.draft_model_config
    checkpoint = getattr(drafter, "hf_config", None)
    budget = scheduler.max_num_scheduled_tokens or scheduler.max_num_batched_tokens
    return lookup.LookupSetup(
        method,
        vars(speculative),
        depth=depth,
        stated_width=width,
        cpu=current_platform.is_cpu(),
        v1_runner=uses_v1_runner(config),
        asynchronous=bool(scheduler.async_scheduling),
        watermarked=getattr(config, "watermark_config", None) is not None,
        recurrent=any(m.is_hybrid or m.is_attention_free for m in (target, drafter) if m),
        mla=target.is_deepseek_mla,
        target_kind=_kind(target.hf_config),
        drafter_kind=_kind(checkpoint),
        architecture=next(iter(getattr(checkpoint, "architectures", None) or ()), None),
        mtp_layers=getattr(checkpoint, "num_nextn_predict_layers", None) or 1,
        multiple_of=(method.name != "dspark" and getattr(checkpoint, "n_predict", None)) or 1,
        room=min(target.max_model_len, budget),
        lora=lora_budget(config),
    )


def _kind(checkpoint: Any) -> str:
    names = getattr(checkpoint, "architectures", None) or ()
    return " ".join([getattr(checkpoint, "model_type", ""), *names])
