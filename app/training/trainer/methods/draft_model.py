"""A small model of the same tokenizer, distilled on the target's answers.

It learns the target's distribution, or only the answers' tokens if there are no hidden states.
"""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from ..batches import Batch
from ..examples import Example
from ..job import Models
from ..sizes import activation_bytes
from ..target import output_head
from . import Trainee, distillation_loss


class DraftModel(Trainee):
    def __init__(self, models: Models, examples: Iterable[Example] | None) -> None:
        folder, options = models.start_from, {"trust_remote_code": models.trust_remote_code}
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype="auto", **options)
        self._tokenizer = AutoTokenizer.from_pretrained(folder, **options)
        self.stored_dtype = self.model.dtype
        self.model.float()
        self._target_head = None
        if models.has_hidden_states:
            self.target_layers, self._target_head = [], output_head(models)

    def loss(self, batch: Batch) -> torch.Tensor:
        return self._forward(batch)[0]

    def evaluate(self, batch: Batch) -> tuple[float, torch.Tensor]:
        loss, logits, first = self._forward(batch)
        guesses = torch.nn.functional.pad(logits.argmax(-1), (first, self.positions))
        # While a draft is right, the model's input is the answer itself.
        rows = zip(guesses.unfold(1, self.positions, 1), batch.lengths, strict=True)
        return float(loss), torch.cat([row[:length] for row, length in rows])

    def export(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self._tokenizer.save_pretrained(folder)

    def activation_bytes(self, tokens: int) -> int:
        config = self.model.config.get_text_config()
        if self._target_head is None:
            return activation_bytes(config.to_dict(), tokens, config.vocab_size)
        head_bytes = 4 * int(self._target_head.numel())
        return head_bytes + activation_bytes(config.to_dict(), tokens, 2 * config.vocab_size)

    def _forward(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor, int]:
        """Return the loss, the logits, and the position at which the logits start."""
        tokens = batch.padded()
        labels = torch.full_like(tokens, -1)
        for row, example in enumerate(batch.examples):
            start, end = example.prompt_length, len(example.tokens)
            labels[row, start : end - 1] = tokens[row, start + 1 : end]
        first = min(example.prompt_length for example in batch.examples)
        logits = self.model(tokens, use_cache=False, logits_to_keep=tokens.shape[1] - first).logits
        learnt = labels >= 0
        ours = logits[learnt[:, first:]].float()
        if self._target_head is None:
            return torch.nn.functional.cross_entropy(ours, labels[learnt]), logits, first
        assert batch.states is not None
        self._target_head = head = self._target_head.to(batch.device, torch.float32)
        states = pad_sequence(batch.states.split(batch.lengths), batch_first=True)[learnt]
        # Two models of one tokenizer may pad their vocabularies to different sizes.
        size = min(len(head), ours.shape[1])
        return distillation_loss(ours[:, :size], states.float() @ head[:size].T), logits, first
