"""An estimate of the trainer's memory, from the configs alone, so that `check` can show it."""

from dataclasses import dataclass

from drafters.checkpoint.checkpoint import HfConfig
from drafters.fit.heads import tapped_layers
from drafters.fit.memory import layer_values

from ..training.trainer import sizes
from ..utils.hardware import GIB
from .messages import EXAM_SIZE, EXAMPLE_TOKENS, MAX_CAPTURED

_BUFFER_TOKENS, _MAX_BUFFER_BYTES = 256 * 1024, 4 * GIB
MIN_BUFFER_TOKENS = 4 * EXAMPLE_TOKENS
# A trained parameter has, in float32, its value, its gradient, AdamW's two moments, its moving
# average and the serving weights' value. Autocast adds a 16-bit copy.
_BYTES_PER_TRAINED = 26
# The GPU's context and kernels, or torch and transformers in host memory.
RUNTIME_BYTES = GIB
# The rows of a training step for each of its tokens, and the logits that each row has.
_ROWS = {"eagle3": 3, "mtp": 3, "dflash": 2, "dspark": 2, "draft-model": 1}


@dataclass(frozen=True)
class Needs:
    # On a CPU, both are in the machine's memory.
    device_bytes: int
    host_bytes: int
    buffer_tokens: int
    bytes_per_token: int


def new_vocabulary(target: HfConfig) -> int:
    """A new head's output layer then costs about as much as its one transformer layer."""
    size = 8 * (target.hidden_size or 0)
    size += -size % sizes.VOCABULARY_STEP
    return min(size, sizes.MAX_VOCABULARY, target.number("vocab_size") or size)


def needs_of(
    method: str, target: HfConfig, drafter: HfConfig | None, buffer_bytes: int | None
) -> Needs:
    """`drafter` is None for a new head, and for the target's own MTP layer."""
    model = drafter or target
    hidden, target_hidden = model.hidden_size or 0, target.hidden_size or 0
    tokens = target.number("vocab_size") or 0
    layers, vocabulary, inputs = model.num_layers or 1, tokens, 0
    if method == "draft-model":
        trained = tokens * hidden * (1 if model.get("tie_word_embeddings") else 2)
        frozen = tokens * target_hidden
    elif method == "mtp":
        layers, trained, frozen = 1, 2 * hidden * hidden, 2 * tokens * hidden
    else:
        if drafter is None:
            layers = 1 if method == "eagle3" else sizes.block_layers(layers)
        vocabulary = (
            model.number("draft_vocab_size") or tokens if drafter else new_vocabulary(target)
        )
        inputs = len(tapped_layers(model)) or 3
        # The first layer reads the embedding too. DSpark also has a row for each token.
        trained = hidden * (inputs * target_hidden + 2 * hidden)
        trained += (tokens + vocabulary) * (model.number("markov_rank") or 0)
        # The candidate and the serving weights each have a head, and the target's rows for it.
        frozen = (tokens + 4 * vocabulary) * hidden
    # Only an MTP layer and a draft model have experts. A new head for such a target is dense.
    dense = {key: value for key, value in model.sections[0].items() if "experts" not in key}
    trained += layers * layer_values(model if drafter or method == "mtp" else HfConfig(dense))

    logits = vocabulary * (1 if method == "eagle3" else 2)
    step = sizes.activation_bytes(model.config, _ROWS[method] * EXAMPLE_TOKENS, logits, layers)
    per_token = max(1, 2 * (inputs + 1) * target_hidden)
    size = buffer_bytes or min(_BUFFER_TOKENS * per_token, _MAX_BUFFER_BYTES)
    # Beside the buffer there are the sequences that are still running, and the fresh examples.
    beside = (3 * MAX_CAPTURED + EXAM_SIZE) * EXAMPLE_TOKENS * per_token
    return Needs(
        device_bytes=RUNTIME_BYTES + _BYTES_PER_TRAINED * trained + 4 * frozen + step,
        host_bytes=RUNTIME_BYTES + size + beside,
        buffer_tokens=size // per_token,
        bytes_per_token=per_token,
    )
