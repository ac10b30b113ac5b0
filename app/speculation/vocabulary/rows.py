"""The rows of an output head whose tokens were seen most lately. Nothing here makes the host wait.

Every tensor is changed in place, so a CUDA graph that holds one reads its new contents.
"""

from collections.abc import Callable, Sequence

import torch


class RecentTokens:
    def __init__(self, vocab_size: int, device: torch.device) -> None:
        # The step in which each token was last seen. Among those that never were, the lower id
        # comes first, because a tokenizer numbers its most frequent tokens first.
        self.last_seen = -torch.arange(vocab_size, device=device)
        self.step = 0

    def note(self, tokens: torch.Tensor) -> None:
        self.step += 1
        # The placeholder of an image may have an id outside the vocabulary.
        self.last_seen.index_fill_(0, tokens.long().clamp(0, len(self.last_seen) - 1), self.step)


class KeptRows:
    """`head` gives the tensors that have a row for each token: the weight, and any scales."""

    def __init__(
        self, head: Callable[[], Sequence[torch.Tensor]], last_seen: torch.Tensor, size: int
    ) -> None:
        self._head, self._last_seen = head, last_seen
        self._ids = last_seen.new_empty(size)
        self.tensors = [whole.new_empty(size, *whole.shape[1:]) for whole in head()]
        self.refresh()

    def refresh(self) -> None:
        """All rows are copied again, so this also picks up weights that a swap has replaced."""
        self._ids.copy_(self._last_seen.topk(len(self._ids), sorted=False).indices)
        for whole, kept in zip(self._head(), self.tensors, strict=True):
            torch.index_select(whole, 0, self._ids, out=kept)

    def spread(self, logits: torch.Tensor) -> torch.Tensor:
        """From logits for the kept rows to those of the whole head, where the others never win."""
        whole = logits.new_full((*logits.shape[:-1], len(self._head()[0])), -torch.inf)
        return whole.index_copy_(-1, self._ids, logits)
