"""The shape of a new head, and the memory of a training step. This module needs no torch."""

from collections.abc import Mapping
from typing import Any

from drafters.checkpoint.checkpoint import HfConfig

MAX_VOCABULARY = 32_000
VOCABULARY_STEP = 64  # vLLM pads an output head to a multiple of this.
# A new block drafter has a layer for every six of the target's, up to the published drafters' five.
_TARGET_LAYERS_PER_LAYER, _MAX_BLOCK_LAYERS = 6, 5


def block_layers(target_layers: int) -> int:
    return min(_MAX_BLOCK_LAYERS, -(-target_layers // _TARGET_LAYERS_PER_LAYER))


def activation_bytes(
    config: Mapping[str, Any], rows: int, vocabulary: int, layers: int | None = None
) -> int:
    """Each row keeps its layers' activations, and the loss makes several copies of its logits."""
    model = HfConfig(config)
    hidden, layers = model.hidden_size or 0, layers or model.num_layers or 1
    inner = model.number("intermediate_size") or 4 * hidden
    return 4 * rows * (layers * (16 * hidden + 4 * inner) + 4 * vocabulary)
