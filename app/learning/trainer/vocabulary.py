"""Let a head's draft vocabulary follow the traffic. Its size is fixed, as a swap requires."""

from collections.abc import Callable, Iterable

import numpy as np
import torch

from ...training.trainer.examples import Example
from ...training.trainer.methods.heads import Head

# An answer may quote its prompt, so a prompt's tokens count a little too.
_PROMPT_WEIGHT = 0.2
# A token must be seen this much more often than one that it would replace.
_HEAD_START = 0.9


def choose_tokens(current: torch.Tensor, examples: Iterable[Example], size: int) -> torch.Tensor:
    """The ids of the most used tokens, rising. `size` is that of the target's vocabulary."""
    scores = np.zeros(size)
    scores[current.numpy()] = _HEAD_START
    for example in examples:
        np.add.at(scores, example.tokens[: example.prompt_length], _PROMPT_WEIGHT)
        np.add.at(scores, example.tokens[example.prompt_length :], 1)
    # A tie goes to the lower id, which a tokenizer gives to the more common token.
    return torch.from_numpy(np.sort(np.argsort(-scores, kind="stable")[: len(current)]))


def follow_traffic(
    head: Head, examples: Iterable[Example]
) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """Change the head's vocabulary. Its old tensors are replaced, and not written into.

    If anything changed, this returns the function that reorders a tensor with a row for each
    draft token, and gives a new token zeros.
    """
    model = head.model
    if not model.use_draft_vocab:
        return None
    device = model.d2t.device
    old = head.target_ids(torch.arange(len(model.d2t), device=device)).cpu()
    new = choose_tokens(old, examples, len(model.t2d))
    if torch.equal(old, new):
        return None
    old_row = torch.full([len(model.t2d)], -1).index_copy(0, old, torch.arange(len(old)))[new]
    old_row, is_kept = old_row.to(device), (old_row >= 0).to(device)[:, None]

    def reorder(rows: torch.Tensor) -> torch.Tensor:
        return rows[old_row] * is_kept

    ours = model.lm_head.weight.data
    theirs, new_theirs = (head.target_head[ids].to(device, ours.dtype) for ids in (old, new))
    guessed = new_theirs if torch.equal(ours, theirs) else new_theirs @ _linear_map(theirs, ours)
    model.lm_head.weight.data = torch.where(is_kept, ours[old_row], guessed)
    model.verifier_lm_head.weight.data = new_theirs
    model.d2t.data = (new - torch.arange(len(new))).to(device)
    model.t2d.data = torch.zeros_like(model.t2d).index_fill(0, new.to(device), True)
    return reorder


def _linear_map(theirs: torch.Tensor, ours: torch.Tensor) -> torch.Tensor:
    """A published head has trained its own rows. Ridge regression guesses them for a new token."""
    gram = theirs.T @ theirs
    gram.diagonal().add_(1e-3 * gram.diagonal().mean())
    return torch.linalg.solve(gram, theirs.T @ ours)
