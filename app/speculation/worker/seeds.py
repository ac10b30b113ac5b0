"""vLLM's rejection sampler makes a seeded answer depend on the drafts, and so on the load.

Here each of a seeded request's tokens is drawn as it is with no drafter, and the draft is accepted
as far as it equals them. A greedy draft is accepted just as often that way. This is for the V2
runner, where a draw depends only on the seed and the position. The host never waits.
"""

from functools import wraps
from typing import Any

import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from ...patching.tools import parameters


def apply() -> None:
    verify = RejectionSampler._verify
    names = parameters(verify)

    @wraps(verify)
    def with_seeds(self: Any, *args: Any) -> Any:
        logits, tokens, counts = verify(self, *args)
        given, states = dict(zip(names, args, strict=False)), self.sampler.sampling_states
        req_indices = given["idx_mapping_np"]
        seeded = states.seeds_set[req_indices] & (states.temperature.np[req_indices] > 0)
        if self.watermark_key is not None or not seeded.any():  # A watermark has its own draws.
            return logits, tokens, counts
        drawn = gumbel_sample(
            logits,
            given["expanded_idx_mapping"],
            states.temperature.gpu,
            states.seeds.gpu,
            given["pos"],
            apply_temperature=False,
            is_drafting=False,
            use_fp64=self.sampler.use_fp64_gumbel,
        )
        # 0.32 and 0.33 have a second copy of the drafts, without those that a grammar rules out.
        inputs = given.get("verify_draft_sampled", given["draft_sampled"])
        ours, our_counts = _compare(drawn, inputs, given["cu_num_logits"], tokens.shape[1])
        chosen = async_tensor_h2d(seeded.tolist(), dtype=torch.bool, device=tokens.device)
        return (
            logits,
            torch.where(chosen[:, None], ours.to(tokens.dtype), tokens),
            torch.where(chosen, our_counts.to(counts.dtype), counts),
        )

    RejectionSampler._verify = with_seeds


def _compare(
    drawn: torch.Tensor, inputs: torch.Tensor, bounds: torch.Tensor, width: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each request's tokens, and how many it is given. A row's draft is the next row's input."""
    rows = bounds[:-1, None] + torch.arange(width, device=drawn.device)
    drafted, last = rows + 1 < bounds[1:, None], len(drawn) - 1
    tokens = drawn[rows.clamp(max=last)]
    accepted = drafted & (tokens == inputs[(rows + 1).clamp(max=last)])
    return tokens, 1 + accepted.cumprod(dim=1).sum(dim=1)
