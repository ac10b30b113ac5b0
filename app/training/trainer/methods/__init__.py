"""What a `Learner` needs of a drafter. Each method has a subclass of `Trainee`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from transformers import PretrainedConfig

from ..batches import Batch
from ..examples import Example
from ..job import Models


class Trainee(ABC):
    model: torch.nn.Module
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
        """Write a checkpoint that vLLM loads. The model cannot be trained afterwards."""

    @abstractmethod
    def activation_bytes(self, tokens: int) -> int:
        """Estimate the memory that a step with this many tokens needs, beyond the weights."""

    def trained(self) -> dict[str, torch.Tensor]:
        return {name: one for name, one in self.model.named_parameters() if one.requires_grad}


def activation_bytes(config: PretrainedConfig, rows: int, vocabulary: int, layers: int) -> int:
    """Each row keeps its layers' activations, and the loss makes several copies of its logits."""
    hidden = config.hidden_size
    inner = getattr(config, "intermediate_size", None) or 4 * hidden
    return int(4 * rows * (layers * (16 * hidden + 4 * inner) + 4 * vocabulary))
