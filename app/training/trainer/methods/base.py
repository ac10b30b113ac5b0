"""What the training loop needs of a drafter."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from ..batches import Batch
from ..examples import Example
from ..job import Job


class Trainee(ABC):
    model: Any
    # How many tokens it drafts in an evaluation.
    positions = 3
    # The target's layers that it reads, beside the last hidden state. None if it reads nothing.
    target_layers: Sequence[int] | None = None

    @abstractmethod
    def __init__(self, job: Job, examples: Iterable[Example] | None) -> None:
        """Build it on the CPU, in float32. With no `examples`, at the largest that it can be."""

    @abstractmethod
    def loss(self, batch: Batch, states: torch.Tensor | None) -> torch.Tensor: ...

    @abstractmethod
    def evaluate(self, batch: Batch, states: torch.Tensor | None) -> tuple[float, torch.Tensor]:
        """The loss, and a row for each token with the drafter's guess at the tokens after it."""

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Write a checkpoint that vLLM loads. The model cannot be trained afterwards."""

    @abstractmethod
    def activation_bytes(self, tokens: int) -> int:
        """About the memory of a step with this many tokens, beyond the weights."""

    def trained(self) -> dict[str, torch.Tensor]:
        return {name: one for name, one in self.model.named_parameters() if one.requires_grad}


def activation_bytes(config: Any, rows: int, vocabulary: int, layers: int) -> int:
    """Each row keeps its layers' activations, and the loss makes several copies of its logits."""
    width = config.hidden_size
    inner = getattr(config, "intermediate_size", None) or 4 * width
    return int(4 * rows * (layers * (16 * width + 4 * inner) + 4 * vocabulary))
