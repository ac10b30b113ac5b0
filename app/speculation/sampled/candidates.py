"""DFlash2 scores the steps between a few candidate tokens, and walks from one to the next.

vLLM's walk has noise of its own built in. This one takes the target's.
"""

import torch
import triton
import triton.language as tl
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax


@triton.jit
def walk_rows(
    scores: tl.tensor,
    candidates: tl.tensor,
    positions: tl.tensor,
    req_indices: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    drafts: tl.tensor,
    k: tl.constexpr,
    count: tl.constexpr,
    lanes: tl.constexpr,
    use_fp64: tl.constexpr,
) -> None:
    first = tl.program_id(0) * k
    req_index = tl.load(req_indices + first)
    if req_index >= 0:  # A row that only pads a graph has -1.
        temperature, seed = tl.load(temperatures + req_index), tl.load(seeds + req_index)
        lane = tl.arange(0, lanes)
        real, chosen = lane < count, tl.full([], 0, tl.int32)
        for step in range(k):
            start = (first + step) * count
            after_chosen = tl.load(scores + (start + chosen) * count + lane, real, float("-inf"))
            tokens = tl.load(candidates + start + lane, real, 0)
            # The noise of a draw belongs to the position before its token.
            before = tl.load(positions + first + step) - 1
            _, best = gumbel_noised_argmax(
                after_chosen.to(tl.float32),
                tokens,
                real,
                seed,
                before,
                temperature,
                False,
                use_fp64,
            )
            chosen = tl.minimum(best, count - 1).to(tl.int32)  # A row of NaN can give any index.
            tl.store(drafts + first + step, tl.load(candidates + start + chosen))


def walk(
    temperatures: torch.Tensor,
    candidates: torch.Tensor,
    scores: torch.Tensor,
    num_reqs: int,
    positions: torch.Tensor,
    req_indices: torch.Tensor,
    _targets_temperatures: torch.Tensor,
    seeds: torch.Tensor,
    drafts: torch.Tensor,
    _draft_logits: None,
    use_fp64: bool,
) -> None:
    """After the drafts' temperatures, it has the parameters of vLLM's `CandidateSampler.sample`."""
    _, k, count = candidates.shape
    inputs = (one.contiguous() for one in (scores, candidates, positions, req_indices))
    sizes = k, count, triton.next_power_of_2(count)
    walk_rows[(num_reqs,)](*inputs, temperatures, seeds, drafts, *sizes, use_fp64, num_warps=1)
