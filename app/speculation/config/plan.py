"""Describe the running vLLM to `drafters.fit.features`, and act on what that decides."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.platforms import current_platform

import drafters
from drafters.fit.facts import EngineFacts, LoraBudget, Setup, model_facts
from drafters.fit.features import Features, decide
from drafters.fit.hybrid import draft_states
from drafters.fit.switches import Switch, can_be_auto, switches

from ...config import Deployment
from ...config.fallback import Default
from ...config.flags import engine_options
from ...errors import UsageError
from ...patching.compat import RELEASE, uses_v1_runner
from ..patches import PATCHES
from ..policy import k_values_up_to
from ..settings import LookupSettings, SteeringSettings
from .drafter import RunningDrafter, config_of, drafter_config
from .graphs import has_decode_graphs

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Unsteered:
    """vLLM's own scheduler runs. `reason` is a clause that follows "because"."""

    reason: str


@dataclass(frozen=True)
class NoLookup:
    """`reason` is a clause that follows "because"."""

    reason: str


class SpeculationPlan(NamedTuple):
    steering: SteeringSettings | Unsteered
    lookup: LookupSettings | NoLookup
    switches: dict[str, Switch]
    can_be_auto: bool


def plan_speculation(
    deployment: Deployment,
    config: VllmConfig,
    running: RunningDrafter,
    admin: bool,
    dropped: Sequence[Default],
) -> SpeculationPlan:
    """`dropped` are the defaults with which a first start failed."""
    faults: dict[str, str | None] = {}

    def fault(feature: str) -> str | None:
        if feature == "steering":
            faults[feature] = PATCHES["steering"].obstacle() or PATCHES["steered_config"].obstacle()
        elif not uses_v1_runner(config):
            faults[feature] = PATCHES["lookup"].obstacle()
        return faults.get(feature)

    setup = _describe(deployment, config, running, admin, dropped)
    features = decide(setup, fault)
    for key, feature in (("num_speculative_tokens", features.auto), ("lookup", features.lookup)):
        if feature.refusal:
            raise UsageError(f"{deployment.origin('drafter', key)}: {feature.refusal}")
    if features.steering.blocked:
        logger.warning("K stays at %d, because %s.", running.tokens, features.steering.why)
    if features.lookup.blocked:
        level = logging.WARNING if faults.get("lookup") else logging.INFO
        logger.log(level, "The lookup is off, because %s.", features.lookup.why)
    if features.max_width.why:
        logger.info("The lookup drafts at most %d tokens, because %s.", *features.max_width)
    if features.max_k.why:
        logger.info("Max K is %d, because %s.", *features.max_k)
    steering, lookup = _plan(features, setup, config)
    return SpeculationPlan(steering, lookup, switches(setup, fault), can_be_auto(setup, fault))


def _describe(
    deployment: Deployment,
    config: VllmConfig,
    running: RunningDrafter,
    admin: bool,
    dropped: Sequence[Default],
) -> Setup:
    method, speculative = drafters.find(running.method), config.speculative_config
    scheduler, parallel = config.scheduler_config, config.parallel_config
    step_tokens = scheduler.max_num_scheduled_tokens or scheduler.max_num_batched_tokens
    lora = LoraBudget(scheduler.max_num_batched_tokens, scheduler.max_num_seqs)
    engine = EngineFacts(
        RELEASE,
        vars(speculative) if speculative else {},
        cpu=current_platform.is_cpu(),
        v1_runner=uses_v1_runner(config),
        async_scheduling=bool(scheduler.async_scheduling),
        data_parallel=parallel.data_parallel_size > 1,
        pipeline_parallel=parallel.pipeline_parallel_size > 1,
        custom_scheduler=scheduler.scheduler_cls is not None,
        replays_ssm=config.cache_config.use_replayssm,
        watermarked=getattr(config, "watermark_config", None) is not None,
        token_budget=min(config.model_config.max_model_len, step_tokens),
        lora=None if config.lora_config is None else lora,
    )
    settings = deployment.drafter.settings
    target = config_of(config.model_config)
    models = model_facts(method, target, drafter_config(config))
    states = draft_states(target, engine_options(deployment, RELEASE))
    return Setup(
        method, settings, running.tokens, deployment.lengths, models, engine, admin, dropped, states
    )


def _plan(
    features: Features, setup: Setup, config: VllmConfig
) -> tuple[SteeringSettings | Unsteered, LookupSettings | NoLookup]:
    if not features.steering.on:
        return Unsteered(features.steering.why), NoLookup(features.lookup.why)
    max_k = features.max_k.value
    start_k = min(setup.start_k, max_k)
    # The V1 runner has only piecewise graphs when K changes, and those take any width.
    needs_graphs = has_decode_graphs(config) and not setup.engine.v1_runner
    # K returns to its starting value after an error in the policy, so that value needs graphs too.
    k_values = sorted({*k_values_up_to(max_k, needs_graphs), start_k})
    steered = SteeringSettings(k_values, start_k, features.auto.on)
    if not features.lookup.on:
        return steered, NoLookup(features.lookup.why)
    return steered, LookupSettings(
        shared=setup.settings.lookup == "shared",
        max_k=max_k,
        widths=features.widths(k_values),
        with_fixed_k=setup.settings.asks_for_lookup,
        drafts_a_block=setup.method.drafts_a_block,
    )
