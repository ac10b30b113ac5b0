"""What a `Learner` needs of a drafter. Each method has a subclass of `Trainee`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from ..batches import Batch
from ..examples import Example
from ..job import Models


class Trainee(ABC):
    model: torch.nn.Module
    # The type of the weights in its checkpoint.
    stored_dtype: torch.dtype
    # The K at which it is evaluated.
    positions = 3
    # The target's layers that it reads beside the last hidden state, or None if it reads no state.
    target_layers: Sequence[int] | None = None

    @abstractmethod
    def __init__(self, models: Models, examples: Iterable[Example] | None) -> None:
        """Build it on the CPU, in float32. With no `examples`, it gets its largest vocabulary."""

    @abstractmethod
    def loss(self, batch: Batch) -> torch.Tensor: ...

    @abstractmethod
    def evaluate(self, batch: Batch) -> tuple[float, torch.Tensor]:
        """Return the loss, and a row for each token with the draft that follows it."""

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Write a checkpoint that vLLM loads."""

    @abstractmethod
    def activation_bytes(self, tokens: int) -> int:
        """Estimate the memory that a step with this many tokens needs, beyond the weights."""

    def trained(self) -> dict[str, torch.Tensor]:
        return {name: one for name, one in self.model.named_parameters() if one.requires_grad}


def distillation_loss(logits: torch.Tensor, target_logits: torch.Tensor) -> torch.Tensor:
    """The mean KL divergence from the target's distribution, as `speculators` has for its heads."""
    ours, theirs = (one.log_softmax(-1, dtype=torch.float32) for one in (logits, target_logits))
    total = torch.nn.functional.kl_div(ours, theirs, reduction="sum", log_target=True)
    return total / max(1, len(logits))
