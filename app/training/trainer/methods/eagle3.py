"""EAGLE-3."""

from collections.abc import Iterable
from typing import Any

import torch

from ..batches import Batch
from ..examples import Example
from .base import activation_bytes
from .head import Head


class Eagle3Head(Head):
    def shape(self) -> dict[str, Any]:
        # vLLM's EAGLE-3 layer has no sliding window, so it must not be trained with one.
        return {"full_attention_indices": [0], "ttt_steps": self.positions}

    def build(self, examples: Iterable[Example] | None) -> Any:
        model = super().build(examples)
        if not model.uses_sliding_window_attn:
            model.config.transformer_layer_config.sliding_window = None
        return model

    def inputs(self, batch: Batch, states: torch.Tensor | None) -> dict[str, torch.Tensor]:
        """Each token goes with the hidden states of the token before it."""
        inputs = super().inputs(batch, states)
        inputs["hidden_states"] = inputs["hidden_states"].roll(1, dims=1)
        inputs["document_ids"][inputs["position_ids"] == 0] = -1  # No token is before these.
        return inputs

    def evaluate(self, batch: Batch, states: torch.Tensor | None) -> tuple[float, torch.Tensor]:
        drafts, loss, _ = self.model(**self.inputs(batch, states), **self.arguments)
        return float(loss), self.target_ids(torch.cat(drafts).T)

    def activation_bytes(self, tokens: int) -> int:
        config, rows = self.model.config.transformer_layer_config, tokens * self.positions
        masks = 4 * tokens * rows * 2
        vocabulary = self.model.draft_vocab_size
        return masks + activation_bytes(config, rows, vocabulary, config.num_hidden_layers)
