"""Examples as batches of tensors."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.nn.utils.rnn import pad_sequence

from .examples import Example


def grouped(lengths: Mapping[int, int], batch_tokens: int) -> list[list[int]]:
    """Group the examples' numbers, in order, so that each group fits `batch_tokens` when padded."""
    groups: list[list[int]] = []
    longest = 0
    for number, length in lengths.items():
        longest = max(longest, length)
        if not groups or longest * (len(groups[-1]) + 1) > batch_tokens:
            groups.append([])
            longest = length
        groups[-1].append(number)
    return groups


@dataclass(frozen=True)
class Batch:
    examples: list[Example]
    device: torch.device
    # A row of the target's hidden states for each token, if the method reads them.
    states: torch.Tensor | None = None

    @property
    def lengths(self) -> list[int]:
        return [len(example.tokens) for example in self.examples]

    def padded(self) -> torch.Tensor:
        """A row for each example. No token attends to the padding, which follows it."""
        rows = [torch.from_numpy(example.tokens) for example in self.examples]
        return pad_sequence(rows, batch_first=True).to(self.device)

    def packed(self, padding: int) -> dict[str, torch.Tensor]:
        """One row with all examples, under the names that the models of `speculators` take."""
        lengths = torch.tensor([*self.lengths, padding])
        documents = torch.tensor([*range(len(self.examples)), -1]).repeat_interleave(lengths)
        positions = torch.cat([torch.arange(length) for length in lengths.tolist()])
        starts = torch.tensor([*(example.prompt_length for example in self.examples), padding])
        tokens = [torch.from_numpy(example.tokens) for example in self.examples]
        row = {
            "input_ids": torch.cat([*tokens, torch.zeros(padding, dtype=torch.long)]),
            "document_ids": documents,
            "position_ids": positions,
            "loss_mask": positions >= starts.repeat_interleave(lengths),
        }
        return {name: values[None].to(self.device) for name, values in row.items()}
