"""Each request's top-k and top-p on the drafter's logits, in one kernel that a graph can hold.

vLLM's own kernel replaces its buffers as batches grow, which a captured graph would not notice.
A draft's cut need not be exact, so this one finds it among the highest logit of each of `_LANES`
groups of tokens. It costs next to nothing for a request with no limit.
"""

import torch
import triton
import triton.language as tl

_LANES, _DEPTH = tl.constexpr(1024), tl.constexpr(8)
# The cut is searched this far below the highest logit, in units of the temperature.
_RANGE, _BISECTIONS = tl.constexpr(24.0), tl.constexpr(12)


@triton.jit
def _highest_cut(scores: tl.tensor, weights: tl.tensor, enough: tl.tensor) -> tl.tensor:
    """The highest score such that those from it upwards weigh `enough`."""
    cut, step = tl.full([], -_RANGE, tl.float32), _RANGE / 2
    for _ in tl.static_range(_BISECTIONS):
        weight = tl.sum(tl.where(scores >= cut + step, weights, 0.0))
        cut = tl.where(weight >= enough, cut + step, cut)
        step /= 2
    return cut


@triton.jit
def truncate_rows(
    logits: tl.tensor,
    stride: tl.tensor,
    size: tl.constexpr,
    req_indices: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    req_index = tl.load(req_indices + row)
    # A row that only pads a graph has the index -1.
    temperature = tl.load(temperatures + req_index, req_index >= 0, 0.0)
    top_k = tl.load(top_ks + req_index, req_index >= 0, 0.0)
    top_p = tl.load(top_ps + req_index, req_index >= 0, 1.0)
    if temperature > 0 and (top_k > 0 or top_p < 1):
        logits += row * stride
        tile = tl.arange(0, _DEPTH)[:, None] * _LANES + tl.arange(0, _LANES)[None, :]
        highest = tl.full([_LANES], float("-inf"), tl.float32)
        for start in range(0, size, _DEPTH * _LANES):
            values = tl.load(logits + start + tile, start + tile < size, float("-inf"))
            highest = tl.maximum(highest, tl.max(values.to(tl.float32), 0))
        best = tl.max(highest)
        scores = (highest - best) / temperature
        cut = _highest_cut(scores, 1.0, tl.where(top_k > 0, top_k, 2.0 * _LANES))
        weights = tl.where(scores >= cut, tl.exp(scores), 0.0)
        cut = tl.maximum(cut, _highest_cut(scores, weights, top_p * tl.sum(weights)))
        for start in range(0, size, _DEPTH * _LANES):
            values = tl.load(logits + start + tile, start + tile < size, float("inf"))
            is_cut = (values.to(tl.float32) - best) / temperature < cut
            tl.store(logits + start + tile, float("-inf"), is_cut)


def truncate(logits: torch.Tensor, req_indices: torch.Tensor, limits: torch.Tensor) -> None:
    """In place. The rows of `limits` have each request's temperature, top-k (or 0) and top-p."""
    rows, size = logits.shape
    truncate_rows[(rows,)](logits, logits.stride(0), size, req_indices.contiguous(), *limits)
