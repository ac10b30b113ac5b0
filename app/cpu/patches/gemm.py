"""A slow fallback in vLLM 0.32 to 0.36, on x86 CPUs that have AVX2 but not AVX-512.

oneDNN has no 16-bit GEMM there, so vLLM falls back to one dot product for each
output. Four tokens then cost four times as much as one, and no drafter can gain anything.
FBGEMM, which comes with torch, reads 16-bit weights once for the whole batch.

FBGEMM stores them as float16. That holds a bfloat16 weight exactly from 2**-17 to 65,280, and a
smaller one to within 3e-8. A layer with a larger weight is left to vLLM. Sums are taken in float32,
as in the fallback.
"""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform

_16_BIT = (torch.bfloat16, torch.float16)


def is_needed(config: VllmConfig) -> bool:
    return bool(
        config.model_config.dtype in _16_BIT
        and config.model_config.enforce_eager  # Packed weights cannot be compiled.
        and torch.backends.cpu.get_cpu_capability() == "AVX2"
        and "fbgemm" in torch.backends.quantized.supported_engines
        and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
        and not current_platform.is_zen_cpu()  # zentorch is installed, and does this itself.
    )


def apply() -> None:
    from vllm.model_executor.layers import utils
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    vllm_dispatch = utils.dispatch_cpu_unquantized_gemm

    def dispatch(layer: Any, remove_weight: bool) -> None:
        if not _suits(layer.weight):
            vllm_dispatch(layer, remove_weight)
            return
        # vLLM also asks this of input embeddings, which few models ever multiply by.
        layer.cpu_linear = packed_linear(layer.weight, lazy=type(layer) is VocabParallelEmbedding)
        if remove_weight:
            layer.weight = torch.nn.Parameter(layer.weight.new_empty(0), requires_grad=False)

    utils.dispatch_cpu_unquantized_gemm = dispatch


def _suits(weight: torch.Tensor) -> bool:
    if weight.is_meta or weight.ndim != 2 or weight.dtype not in _16_BIT or not weight.numel():
        return False
    return all(
        abs(float(end)) <= torch.finfo(torch.float16).max for end in weight.detach().aminmax()
    )


def packed_linear(weight: torch.Tensor, lazy: bool = False) -> Callable[..., torch.Tensor]:
    source = [weight]  # Emptied by packing, so that the weights are not held twice.

    @cache
    def packed() -> Any:
        with warnings.catch_warnings(action="ignore"):
            return torch.ops.quantized.linear_prepack_fp16(source.pop().detach().float(), None)

    def linear(x: torch.Tensor, _weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        product = torch.ops.quantized.linear_dynamic_fp16(x.float(), packed())
        return (product if bias is None else product + bias).to(x.dtype)

    if not lazy:
        packed()
    return linear
