"""On a CPU in eager mode, half of a small draft model's pass goes to calling its operators.

This runs its short passes in a few compiled loops, on a copy of its weights in 8 bits. Attention
and the KV cache stay vLLM's. The quantization can change drafts, never the output.
"""

import logging
import os
from typing import Any

import torch
from vllm.config import VllmConfig

from ...speculation.settings import LookupSettings
from .skipping import backfills

logger = logging.getLogger("vllm.draftgate")


def is_needed(config: VllmConfig) -> bool:
    if LookupSettings.of(config) is None or not backfills(config):
        return False
    drafter = config.speculative_config.draft_model_config
    checkpoint = drafter.hf_config
    return bool(
        drafter.architecture == "LlamaForCausalLM"
        and drafter.quantization is None
        and config.model_config.enforce_eager
        and config.parallel_config.world_size == 1
        and not any(
            getattr(checkpoint, f"{n}bias", False) for n in ("", "attention_", "mlp_", "qkv_")
        )
    )


def apply() -> None:
    import numba
    from vllm.model_executor.layers import utils
    from vllm.v1.spec_decode.draft_model import DraftModelProposer

    from .llama import QuickLlama

    load = DraftModelProposer._get_model

    def get_model(self: Any) -> Any:
        weights, dispatch = {}, utils.dispatch_cpu_unquantized_gemm

        def keep_weight(layer: Any, remove_weight: bool) -> None:
            weights[layer] = layer.weight.detach()  # vLLM drops the weight once it is packed.
            dispatch(layer, remove_weight)

        utils.dispatch_cpu_unquantized_gemm = keep_weight
        try:
            model = load(self)
        finally:
            utils.dispatch_cpu_unquantized_gemm = dispatch
        # numba shares torch's OpenMP threads, and would set their number to that of all cores.
        os.environ["NUMBA_NUM_THREADS"] = str(torch.get_num_threads())
        try:
            numba.config.reload_config()
            quick = QuickLlama(model, weights)
        except Exception:
            logger.exception("The draft model keeps vLLM's own passes, which are slower.")
        else:
            model.forward, model.compute_logits = quick.forward, quick.compute_logits
            model.quick_llama = quick
        return model

    DraftModelProposer._get_model = get_model
