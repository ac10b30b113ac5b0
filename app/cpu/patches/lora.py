"""On a CPU, vLLM 0.32 adds a LoRA adapter to the tokens of requests that use none.

Such a token's adapter has the index -1, which torch reads as the last adapter. The wrong keys and
values then stay in the prefix cache. Every adapter's update ends in one of two functions, so here
those get zeros as the input of such a token.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.lora.ops.torch_ops import lora_ops
from vllm.lora.punica_wrapper import punica_cpu


def apply() -> None:
    for name in ("bgmv_expand", "bgmv_expand_slice"):
        expand = _only_with_an_adapter(getattr(lora_ops, name))
        setattr(lora_ops, name, expand)
        setattr(punica_cpu, name, expand)


def _only_with_an_adapter(expand: Callable[..., None]) -> Callable[..., None]:
    def masked(
        inputs: torch.Tensor,
        weights: torch.Tensor,
        output: torch.Tensor,
        indices: torch.Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        inputs = inputs.masked_fill(indices[:, None] < 0, 0)
        expand(inputs, weights, output, indices, *args, **kwargs)

    return masked
