"""End a draft model's draft once it is unlikely to be accepted. CPU, V1 runner.

On a GPU the passes are one graph, and a look at their outcome would make the host wait.
"""

from collections.abc import Callable
from typing import Any

import torch

from app.control.lookup.planner import Stop


class _Enough(Exception):
    """vLLM's loop over the passes has no other way out."""


def draft_while_sure(
    drafter: Any, stop: Stop, propose: Callable[[], Any]
) -> tuple[torch.Tensor, list[list[int]]]:
    """The drafts, and the drafter's probability for each of their tokens, in tenths."""
    chances, tokens, tenths = torch.tensor(stop.chances), [], []

    def sample(hidden: torch.Tensor) -> torch.Tensor:
        logits = drafter.model.compute_logits(hidden)
        probability, token = logits.softmax(dim=-1, dtype=torch.float32).max(dim=-1)
        tokens.append(token)
        tenths.append((probability.nan_to_num() * len(chances)).long().clamp(max=len(chances) - 1))
        if chances[torch.stack(tenths)].prod(dim=0).mean() < stop.least:
            raise _Enough
        return token

    drafter._greedy_sample = sample
    try:
        propose()
    except _Enough:
        pass
    finally:
        del drafter._greedy_sample
    if not tokens:
        raise RuntimeError("vLLM's draft model no longer samples in `_greedy_sample`.")
    return torch.stack(tokens, dim=1), torch.stack(tenths, dim=1).tolist()
