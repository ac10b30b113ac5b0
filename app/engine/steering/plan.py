"""Decide whether K is steered, and make vLLM's config ready for that."""

import argparse
import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.platforms import current_platform

import drafters
from app.config import Deployment
from app.control import choices_up_to
from app.engine.compat import RELEASE, uses_v1_runner
from app.engine.speculation import RunningDrafter
from app.errors import UsageError
from drafters.fit.platforms import has_cpu_state_fault
from drafters.fit.steering import Setup, obstacle, refusal

logger = logging.getLogger(__name__)

_TABLE = "num_speculative_tokens_per_batch_size"


@dataclass(frozen=True)
class Steered:
    choices: list[int]
    # Where K starts, and stays unless it is `auto`.
    fixed: int
    auto: bool


@dataclass(frozen=True)
class Unsteered:
    """vLLM's own scheduler runs."""

    # A clause.
    reason: str


def plan_steering(
    deployment: Deployment, config: VllmConfig, running: RunningDrafter, admin: bool
) -> Steered | Unsteered:
    stated = deployment.drafter.num_speculative_tokens
    if config.speculative_config is None:
        return Unsteered("there is no drafter")
    auto = not isinstance(stated, int)
    if not (auto or admin or deployment.drafter.asks_for_lookup):
        return Unsteered("a number was given")
    method = drafters.find(running.method)
    if reason := obstacle(_setup(method, config)):
        if stated == "auto":
            where = deployment.origin("drafter", "num_speculative_tokens")
            raise UsageError(f"{where}: {refusal(reason)}")
        if auto or admin:
            logger.warning("K stays at %d, because %s.", running.tokens, reason)
        return Unsteered(reason)
    ceiling = deployment.drafter.max_speculative_tokens
    if ceiling is None:
        usual = method.ceiling(deployment.lengths) if auto else None
        ceiling = max(usual or 0, running.tokens)
    fixed = min(running.tokens, ceiling)
    return Steered(sorted({*choices_up_to(ceiling), *([] if auto else [fixed])}), fixed, auto)


def steered_config(
    plan: Steered,
    first: VllmConfig,
    args: argparse.Namespace,
    create: Callable[[argparse.Namespace], VllmConfig],
    widths: Sequence[int] = (),
) -> VllmConfig:
    """The config again. vLLM sizes buffers and graphs as it makes one, from K and the table."""
    places = first.scheduler_config.max_num_seqs
    listed = _most_useful(widths, plan.choices[-1], places) if widths else plan.choices
    table = declared_table(listed, places)
    # vLLM would drop the table with a warning that is meant for MoE models.
    replicated = first.parallel_config.data_parallel_size > 1
    args = copy.deepcopy(args)
    args.speculative_config = (args.speculative_config or {}) | {
        "num_speculative_tokens": listed[-1],
        _TABLE: None if replicated else table,
    }
    config = create(args)
    if replicated:
        setattr(config.speculative_config, _TABLE, table)
        if uses_v1_runner(config):
            config._maybe_override_dynamic_sd_cudagraph_mode()
    scheduler = config.scheduler_config
    name = "SteeredAsyncScheduler" if scheduler.async_scheduling else "SteeredScheduler"
    scheduler.scheduler_cls = f"{__package__}.scheduler.{name}"
    return config


def declared_table(choices: Sequence[int], most_requests: int) -> list[tuple[int, int, int]]:
    """A table by batch size that is never followed. It has vLLM capture graphs for each K.

    vLLM 0.35 captures a K only up to its largest listed batch, so all are listed at the top. There
    is room for no more values than the engine has places for requests.
    """
    others = choices[:-1][: most_requests - 1]
    rows = [(most_requests - place, most_requests - place, k) for place, k in enumerate(others)]
    return [(1, most_requests - len(others), choices[-1]), *reversed(rows)]


def _most_useful(widths: Sequence[int], depth: int, count: int) -> list[int]:
    """A small batch mostly runs at the widest width or at the depth, and a full one at 0."""
    ranked = dict.fromkeys([widths[-1], depth, 0, *reversed(widths)])
    return sorted(list(ranked)[:count])


def _setup(method: drafters.Method, config: VllmConfig) -> Setup:
    parallel, model = config.parallel_config, config.model_config
    platform = "cpu" if current_platform.is_cpu() else None
    return Setup(
        method,
        vars(config.speculative_config),
        experts_across_ranks=parallel.data_parallel_size > 1 and model.is_moe,
        pipelined=parallel.pipeline_parallel_size > 1,
        own_scheduler=config.scheduler_config.scheduler_cls is not None,
        cpu_state_fault=has_cpu_state_fault(model.hf_config.model_type, platform, RELEASE),
    )
