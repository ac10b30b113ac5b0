"""DFlash and DSpark, which draft a whole block after an anchor token."""

from collections.abc import Iterable
from typing import Any

import torch

from ..batches import Batch
from ..examples import Example
from .base import activation_bytes
from .head import Head

_MOST_LAYERS = 5  # As in the published drafters.
_TARGET_LAYERS_FOR_EACH = 6
# The blocks of a step have this many rows for each token of its batch.
_ROWS_FOR_EACH_TOKEN = 2


class BlockHead(Head):
    def shape(self) -> dict[str, Any]:
        layers = min(_MOST_LAYERS, -(-self._target.num_hidden_layers // _TARGET_LAYERS_FOR_EACH))
        return {"num_layers": layers, "full_attention_indices": [*range(layers)], "block_size": 8}

    def build(self, examples: Iterable[Example] | None) -> Any:
        model = super().build(examples)
        if not model.uses_sliding_window_attn:
            # Full attention is trained to see its whole block. vLLM reads that from this key.
            model.config.sliding_window_non_causal = True
        self._first_draft = 0 if model.config.sample_from_anchor else 1
        self.positions = model.block_size - self._first_draft
        return model

    def loss(self, batch: Batch, states: torch.Tensor | None) -> torch.Tensor:
        inputs = self.inputs(batch, states)
        anchors = min(self._anchors_at_once(batch), int(inputs["loss_mask"].sum()))
        return self.model(**inputs, **self.arguments | {"max_anchors": anchors})[1]

    def evaluate(self, batch: Batch, states: torch.Tensor | None) -> tuple[float, torch.Tensor]:
        """Every token of the answers is an anchor, a slice of them at a time."""
        inputs, chosen, losses = self.inputs(batch, states), [], []
        answers = inputs["loss_mask"][0]
        (name, (function, weight)), *_ = self.arguments["loss_config"].items()

        # The model returns no logits, but gives them to its loss.
        def watched(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            chosen.append(logits.argmax(-1).view(-1, self.model.block_size))
            return function(logits, targets)

        drafts = answers.new_zeros((len(answers), self.positions), dtype=torch.long)
        for anchors in answers.nonzero()[:, 0].split(self._anchors_at_once(batch)):
            inputs["loss_mask"] = torch.zeros_like(answers).index_fill(0, anchors, True)[None]
            own = {
                "max_anchors": len(anchors),
                "loss_config": {name: (watched, weight)},
                # DFlash's own weights rise with acceptance, and its loss would rise with them.
                "per_position_loss_weight": "fixed-exp-decay",
            }
            losses.append(float(self.model(**inputs, **self.arguments | own)[1]))
            drafts[anchors] = self.target_ids(chosen[-1][:, self._first_draft :])
        return sum(losses) / len(losses), drafts

    def activation_bytes(self, tokens: int) -> int:
        config, rows = self.model.config.transformer_layer_config, tokens * _ROWS_FOR_EACH_TOKEN
        masks = 4 * rows * (rows + tokens) * config.num_hidden_layers
        vocabulary = 2 * self.model.draft_vocab_size  # The target has logits for each row too.
        return int(masks) + activation_bytes(config, rows, vocabulary, config.num_hidden_layers)

    def _anchors_at_once(self, batch: Batch) -> int:
        return max(1, _ROWS_FOR_EACH_TOKEN * sum(batch.lengths) // int(self.model.block_size))
