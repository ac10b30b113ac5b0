"""Decide whether K is steered, and between which values."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.platforms import current_platform

import drafters
from drafters.fit.lora import StepBudget
from drafters.fit.platforms import has_cpu_state_fault
from drafters.fit.steering import SteeringSetup, default_ceiling, obstacle, refusal

from ...config import Deployment
from ...config.fallback import Default
from ...errors import UsageError
from ...patching import registry
from ...patching.compat import RELEASE, uses_v1_runner
from ..policy import choices_up_to
from .drafter import RunningDrafter
from .graphs import has_decode_graphs

logger = logging.getLogger(__name__)

FAILED_TO_START = "the engine failed to start that way"


@dataclass(frozen=True)
class Steered:
    choices: list[int]
    # Where K starts, and stays unless it is `auto`.
    fixed: int
    auto: bool


@dataclass(frozen=True)
class Unsteered:
    """vLLM's own scheduler runs."""

    # A clause that follows "because".
    reason: str


def plan_steering(
    deployment: Deployment,
    config: VllmConfig,
    running: RunningDrafter,
    admin: bool,
    dropped: Sequence[Default],
) -> Steered | Unsteered:
    stated = deployment.drafter.num_speculative_tokens
    if config.speculative_config is None:
        return Unsteered("there is no drafter")
    auto = not isinstance(stated, int) and "auto" not in dropped
    if {"auto", "admin"} & set(dropped) and not deployment.drafter.asks_for_lookup:
        return Unsteered(FAILED_TO_START)
    if not (auto or admin or deployment.drafter.asks_for_lookup):
        return Unsteered("a number was given")
    method = drafters.find(running.method)
    unpatched = registry.obstacle("steering") or registry.obstacle("steered_config")
    if reason := obstacle(_setup(method, config)) or unpatched:
        if stated == "auto":
            where = deployment.origin("drafter", "num_speculative_tokens")
            raise UsageError(f"{where}: {refusal(reason)}")
        if auto or admin:
            logger.warning("K stays at %d, because %s.", running.tokens, reason)
        return Unsteered(reason)
    ceiling = deployment.drafter.max_speculative_tokens
    if ceiling is None:
        usual = default_ceiling(method, deployment.lengths, running.tokens, lora_budget(config))
        ceiling = usual if auto else running.tokens
    fixed = min(running.tokens, ceiling)
    # The V1 runner has only piecewise graphs when K moves, and those take any width.
    choices = choices_up_to(ceiling, has_decode_graphs(config) and not uses_v1_runner(config))
    # K stays at its starting value after an error in the policy, so that value needs graphs too.
    return Steered(sorted({*choices, fixed}), fixed, auto)


def lora_budget(config: VllmConfig) -> StepBudget | None:
    scheduler = config.scheduler_config
    budget = StepBudget(scheduler.max_num_batched_tokens, scheduler.max_num_seqs)
    return None if config.lora_config is None else budget


def _setup(method: drafters.Method, config: VllmConfig) -> SteeringSetup:
    parallel, model = config.parallel_config, config.model_config
    platform = "cpu" if current_platform.is_cpu() else None
    return SteeringSetup(
        method,
        vars(config.speculative_config),
        experts_across_ranks=parallel.data_parallel_size > 1 and model.is_moe,
        pipelined=parallel.pipeline_parallel_size > 1,
        own_scheduler=config.scheduler_config.scheduler_cls is not None,
        cpu_state_fault=has_cpu_state_fault(model.hf_config.model_type, platform, RELEASE),
        replays_ssm=config.cache_config.use_replayssm,
    )
