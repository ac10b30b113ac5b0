"""Two faults in the rejection sampler of vLLM 0.32 and 0.33, on a CPU with the V1 runner.

1. The kernel that spreads each request's temperature, top-p and top-k over its draft tokens
   writes into a temporary copy. Sampling then reads uninitialised memory, and returns noise.
2. On a step with no draft, top-k without top-p takes the maximum of an empty tensor. The
   exception ends the engine.
"""

import torch
from vllm.v1.sample import rejection_sampler

_apply_sampling_constraints = rejection_sampler.apply_sampling_constraints


def apply() -> None:
    rejection_sampler.expand_batch_to_tokens = expand_batch_to_tokens
    rejection_sampler.apply_sampling_constraints = apply_sampling_constraints


def expand_batch_to_tokens(
    x: torch.Tensor,
    cu_num_tokens: torch.Tensor,
    num_tokens: int,
    replace_from: int = 0,
    replace_to: int = 0,
) -> torch.Tensor:
    lengths = torch.diff(cu_num_tokens, prepend=cu_num_tokens.new_zeros(1))
    values = x.masked_fill(x == replace_from, replace_to)
    return values.repeat_interleave(lengths.long(), output_size=num_tokens)


def apply_sampling_constraints(
    logits: torch.Tensor, *args: object, **kwargs: object
) -> torch.Tensor:
    return _apply_sampling_constraints(logits, *args, **kwargs) if len(logits) else logits
