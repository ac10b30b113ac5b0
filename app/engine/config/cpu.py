"""Settings that Draftgate chooses on a CPU, where vLLM's defaults are made for a whole server."""

import argparse
import logging
import os

from vllm.config import ModelConfig, VllmConfig
from vllm.platforms import current_platform

from ...utils import hardware
from .cpu_environment import cpu_environment

logger = logging.getLogger(__name__)

# These arrive as None when the user did not give them.
CHOSEN_OPTIONS = ("enforce_eager", "gpu_memory_utilization", "optimization_level")
DEFAULT_CACHE = 2 * hardware.GIB


def choose_options(args: argparse.Namespace) -> None:
    args.choose_cache_size = False
    if not current_platform.is_cpu():
        return
    workers = args.tensor_parallel_size * args.pipeline_parallel_size
    workers *= args.data_parallel_size_local or args.data_parallel_size
    # The engine core is a new process, so it is not too late even for LD_PRELOAD.
    chosen = cpu_environment(os.environ, max(1, workers))
    os.environ.update(chosen)

    wants_compiling = args.optimization_level is not None or args.compilation_config.mode
    if args.enforce_eager is None and not wants_compiling:
        args.enforce_eager = True  # Compiling takes minutes, and the matrix products stay the same.
        chosen["enforce_eager"] = "true"
    args.choose_cache_size = (
        args.kv_cache_memory_bytes is None
        and args.gpu_memory_utilization is None
        and not os.environ.get("VLLM_CPU_KVCACHE_SPACE")
    )
    if chosen:
        logger.info("Chosen for this CPU: %s", " ".join(f"{k}={v}" for k, v in chosen.items()))


def choose_cache_size(config: VllmConfig) -> None:
    """vLLM would fill nearly all of the machine's memory with its KV cache."""
    per_token = _bytes_per_token(config.model_config)
    speculative = config.speculative_config
    drafter = speculative and speculative.draft_model_config
    if drafter and drafter is not config.model_config:  # For n-gram it is the target's.
        per_token += _bytes_per_token(drafter)
    # vLLM keeps one block back, and a drafter looks into the next.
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
