"""Print, for each row, the tokens that our cut keeps and those that vLLM's exact one does."""

import json

import torch
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

from app.speculation.sampled.truncation import truncate

SIZE = 9000
# A request's temperature, top-k and top-p. The first two have nothing to cut.
LIMITS = [(0, 5, 0.5), (1, 0, 1), (1, 7, 1), (0.7, 20, 0.8), (0.5, 0, 0.9), (1, 1, 1)]

if __name__ == "__main__":
    torch.manual_seed(0)
    logits = 4 * torch.randn(len(LIMITS) + 1, 2, SIZE)[:, 0]
    logits[:, -1] = logits.max() + 0.5
    limits = torch.tensor(LIMITS).T.contiguous()
    ours = logits.clone()
    truncate(ours, torch.tensor([*range(len(LIMITS)), -1]), limits)
    temperature, top_k, top_p = limits[:, 2:]
    top_k = torch.where(top_k > 0, top_k, SIZE).int()
    logits[2:-1] = apply_top_k_top_p_pytorch(logits[2:-1] / temperature[:, None], top_k, top_p)
    kept = ([row.isfinite().nonzero()[:, 0].tolist() for row in one] for one in (ours, logits))
    print(json.dumps(list(kept)))
