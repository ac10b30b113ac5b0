"""Settings that Draftgate chooses on a CPU, where vLLM's defaults are made for a whole server."""

import argparse
import logging
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from vllm.config import ModelConfig, VllmConfig
from vllm.platforms import current_platform

from ..utils import hardware
from .environment import cpu_environment

logger = logging.getLogger(__name__)

DEFAULT_CACHE = 2 * hardware.GIB


@dataclass(frozen=True)
class CpuChoices:
    environment: Mapping[str, str] = field(default_factory=dict)
    enforce_eager: bool = False
    # The size itself needs the model's config, so `choose_cache_size` sets it later.
    sizes_cache: bool = False


def choose_for_cpu(args: argparse.Namespace, explicit: Collection[str]) -> CpuChoices:
    """`explicit` names the options that the user set. Nothing is chosen on a GPU."""
    if not current_platform.is_cpu():
        return CpuChoices()
    workers = args.tensor_parallel_size * args.pipeline_parallel_size
    workers *= args.data_parallel_size_local or args.data_parallel_size
    wants_compiling = "optimization_level" in explicit or args.compilation_config.mode
    choices = CpuChoices(
        environment=cpu_environment(os.environ, max(1, workers)),
        # Compiling takes minutes, and does not speed up the GEMMs, where the time goes.
        enforce_eager=not ("enforce_eager" in explicit or wants_compiling),
        sizes_cache=args.kv_cache_memory_bytes is None
        and "gpu_memory_utilization" not in explicit
        and not os.environ.get("VLLM_CPU_KVCACHE_SPACE"),
    )
    shown = [f"{name}={value}" for name, value in choices.environment.items()]
    if shown := shown + ["enforce_eager=true"] * choices.enforce_eager:
        logger.info("Chosen for this CPU: %s", " ".join(shown))
    return choices


def choose_cache_size(config: VllmConfig) -> None:
    """vLLM would fill nearly all of the machine's memory with its KV cache."""
    per_token = _bytes_per_token(config.model_config)
    speculative = config.speculative_config
    drafter = speculative and speculative.draft_model_config
    if drafter and drafter is not config.model_config:  # n-gram reuses the target's config.
        per_token += _bytes_per_token(drafter)
    # Spare blocks: vLLM reserves one, and a drafter allocates slots past the last token.
    one_request = per_token * (
        config.model_config.max_model_len + 4 * config.cache_config.block_size
    )
    all_requests = one_request * config.scheduler_config.max_num_seqs
    size = max(one_request, min(all_requests, DEFAULT_CACHE, hardware.available_memory() // 8))
    config.cache_config.kv_cache_memory_bytes = size
    logger.info("Chosen for this CPU: kv_cache_memory_bytes=%d", size)


def _bytes_per_token(model: ModelConfig) -> int:
    heads = model.get_total_num_hidden_layers() * model.get_total_num_kv_heads()
    return int(2 * heads * model.get_head_size() * model.dtype.itemsize)
