"""A small model of the same tokenizer, distilled on the target's answers.

It learns the answers' tokens and not the target's logits, so the target need not be in memory.
"""

from collections.abc import Iterable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ..batches import Batch
from ..examples import Example
from ..job import Models
from . import Trainee, activation_bytes


class DraftModel(Trainee):
    def __init__(self, models: Models, examples: Iterable[Example] | None) -> None:
        folder, options = models.start_from, {"trust_remote_code": models.trust_remote_code}
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype="auto", **options)
        self._tokenizer = AutoTokenizer.from_pretrained(folder, **options)
        self._stored_dtype = self.model.dtype
        self.model.float()

    def loss(self, batch: Batch) -> torch.Tensor:
        return self._forward(batch)[0]

    def evaluate(self, batch: Batch) -> tuple[float, torch.Tensor]:
        loss, logits, first = self._forward(batch)
        guesses = torch.nn.functional.pad(logits.argmax(-1), (first, self.positions))
        # While a draft is right, the model's input is the answer itself.
        rows = zip(guesses.unfold(1, self.positions, 1), batch.lengths, strict=True)
        return float(loss), torch.cat([row[:length] for row, length in rows])

    def export(self, folder: Path) -> None:
        self.model.to(self._stored_dtype).save_pretrained(folder)
        self._tokenizer.save_pretrained(folder)

    def activation_bytes(self, tokens: int) -> int:
        config = self.model.config.get_text_config()
        return activation_bytes(config, tokens, config.vocab_size, config.num_hidden_layers)

    def _forward(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor, int]:
        """Return the loss, the logits, and the position at which the logits start."""
        tokens = batch.padded()
        labels = torch.full_like(tokens, -1)
        for row, example in enumerate(batch.examples):
            start, end = example.prompt_length, len(example.tokens)
            labels[row, start : end - 1] = tokens[row, start + 1 : end]
        first = min(example.prompt_length for example in batch.examples)
        logits = self.model(tokens, use_cache=False, logits_to_keep=tokens.shape[1] - first).logits
        loss = torch.nn.functional.cross_entropy(
            logits.flatten(0, 1).float(), labels[:, first:].flatten(), ignore_index=-1
        )
        return loss, logits, first
