"""The drafters that `speculators` builds. All of them read the target's hidden states."""

import argparse
import itertools
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import torch
from speculators import SpeculatorModel
from speculators.train.cli import build_draft_model
from speculators.train.config import TrainConfig
from speculators.train.vocab_mapping import build_vocab_mappings_from_distribution

from ..batches import Batch
from ..examples import Example
from ..job import Models
from ..sizes import MAX_VOCABULARY, VOCABULARY_STEP, activation_bytes, block_layers
from ..target import output_head, text_config
from . import Trainee
from .copying import start_as_copier
from .published import load_head

# If the target has fewer layers than this, a new drafter reads its last three.
_MIN_USUAL_LAYERS = 8
# The blocks of a training step have this many rows for each token of its batch.
_ROWS_PER_TOKEN = 2


class Head(Trainee):
    def __init__(self, models: Models, examples: Iterable[Example] | None) -> None:
        self._models, self._target = models, text_config(models)
        settings = {
            "speculator_type": models.method,
            "verifier_name_or_path": str(models.target),
            "trust_remote_code": models.trust_remote_code,
            # These two run on any device, and compile nothing.
            "draft_attn_impl": "sdpa",
            "loss_implementation": "eager",
        }
        self._settings = TrainConfig.from_flat(settings | self.shape()).flatten()
        # This is only mapped. Reading it first refuses a target whose head is quantized.
        self.target_head = output_head(models)
        self.model = self.build(examples).float()
        self.stored_dtype = self._target.dtype or torch.bfloat16
        self.target_layers = self.model.target_layer_ids
        # The target applies its own last norm, whose kind `speculators` would have to guess.
        self.model.verifier_norm = torch.nn.Identity()
        self.arguments, _ = self.model.get_trainer_kwargs(**self._settings)

    @abstractmethod
    def shape(self) -> dict[str, object]:
        """The settings of a new drafter that differ from the defaults of `speculators`."""

    def build(self, examples: Iterable[Example] | None) -> torch.nn.Module:
        if self._models.start_from:
            return load_head(self._models.start_from, self._models)
        layers, vocabulary = self._target.num_hidden_layers, self._target.vocab_size
        settings = argparse.Namespace(**self._settings)
        if layers < _MIN_USUAL_LAYERS:
            settings.target_layer_ids = list(range(max(0, layers - 3), layers))
        counts = _token_counts(examples) if examples else dict.fromkeys(range(vocabulary), 1)
        size = self._models.vocabulary or len(counts) + -len(counts) % VOCABULARY_STEP
        size = min(size, MAX_VOCABULARY, vocabulary)
        d2t, t2d = build_vocab_mappings_from_distribution(counts, size, vocabulary)
        model_class = SpeculatorModel.registry[self._models.method]
        return build_draft_model(settings, model_class, t2d, d2t, size)

    def inputs(self, batch: Batch) -> dict[str, torch.Tensor]:
        """The models make no draft at the last tokens of a row, so the row is padded."""
        assert batch.states is not None
        padding, hidden = self.positions + 2, self._target.hidden_size
        states = torch.nn.functional.pad(batch.states.float(), (0, 0, 0, padding))[None]
        return batch.packed(padding) | {
            "hidden_states": states[..., :-hidden],
            "verifier_last_hidden_states": states[..., -hidden:],
        }

    def loss(self, batch: Batch) -> torch.Tensor:
        return self.model(**self.inputs(batch), **self.arguments)[1]

    def target_ids(self, draft_ids: torch.Tensor) -> torch.Tensor:
        return draft_ids if self.model.d2t is None else draft_ids + self.model.d2t[draft_ids]

    def export(self, folder: Path) -> None:
        self.model.config.speculators_config.verifier.name_or_path = self._models.target_name
        self.model.save_pretrained(folder)


class Eagle3Head(Head):
    def shape(self) -> dict[str, object]:
        return {
            # vLLM's EAGLE-3 layer has no sliding window, so it must not be trained with one.
            "full_attention_indices": [0],
            "ttt_steps": self.positions,
            # Each of the target's layers gets a norm, or the last one's scale drowns the others.
            "fc_norm": True,
            "norm_before_fc": False,
        }

    def build(self, examples: Iterable[Example] | None) -> torch.nn.Module:
        model = super().build(examples)
        if not model.uses_sliding_window_attn:
            model.config.transformer_layer_config.sliding_window = None
        if not self._models.start_from:
            embeddings = model.embed_tokens.weight[slice(None) if model.t2d is None else model.t2d]
            start_as_copier(
                model.layers[0], embeddings.data.float(), model.lm_head.weight.data.float()
            )
        return model

    def inputs(self, batch: Batch) -> dict[str, torch.Tensor]:
        """Each token goes with the hidden states of the token before it."""
        inputs = super().inputs(batch)
        inputs["hidden_states"] = inputs["hidden_states"].roll(1, dims=1)
        inputs["document_ids"][inputs["position_ids"] == 0] = -1  # No token precedes these.
        return inputs

    def evaluate(self, batch: Batch) -> tuple[float, torch.Tensor]:
        drafts, loss, _ = self.model(**self.inputs(batch), **self.arguments)
        return float(loss), self.target_ids(torch.cat(drafts).T)

    def activation_bytes(self, tokens: int) -> int:
        config, rows = self.model.config.transformer_layer_config, tokens * self.positions
        masks = 4 * tokens * rows * 2
        vocabulary = self.model.draft_vocab_size
        return masks + activation_bytes(config.to_dict(), rows, vocabulary)


class BlockHead(Head):
    """DFlash and DSpark, which draft a whole block after an anchor token."""

    def shape(self) -> dict[str, object]:
        layers = block_layers(self._target.num_hidden_layers)
        return {"num_layers": layers, "full_attention_indices": [*range(layers)], "block_size": 8}

    def build(self, examples: Iterable[Example] | None) -> torch.nn.Module:
        model = super().build(examples)
        if not model.uses_sliding_window_attn:
            # Full attention is trained to see its whole block. vLLM reads that from this key.
            model.config.sliding_window_non_causal = True
        self._first_draft = 0 if model.config.sample_from_anchor else 1
        self.positions = model.block_size - self._first_draft
        return model

    def loss(self, batch: Batch) -> torch.Tensor:
        inputs = self.inputs(batch)
        anchors = min(self._anchors_at_once(batch), int(inputs["loss_mask"].sum()))
        return self.model(**inputs, **self.arguments | {"max_anchors": anchors})[1]

    def evaluate(self, batch: Batch) -> tuple[float, torch.Tensor]:
        """Every token of the answers is an anchor, a slice of them at a time."""
        inputs, chosen, losses = self.inputs(batch), [], []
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
                # DFlash's default weights rise with acceptance, and the loss would rise with them.
                "per_position_loss_weight": "fixed-exp-decay",
            }
            losses.append(float(self.model(**inputs, **self.arguments | own)[1]))
            drafts[anchors] = self.target_ids(chosen[-1][:, self._first_draft :])
        return sum(losses) / len(losses), drafts

    def activation_bytes(self, tokens: int) -> int:
        config, rows = self.model.config.transformer_layer_config, tokens * _ROWS_PER_TOKEN
        masks = 4 * rows * (rows + tokens) * config.num_hidden_layers
        vocabulary = 2 * self.model.draft_vocab_size  # The target has logits for each row too.
        return int(masks) + activation_bytes(config.to_dict(), rows, vocabulary)

    def _anchors_at_once(self, batch: Batch) -> int:
        return max(1, _ROWS_PER_TOKEN * sum(batch.lengths) // int(self.model.block_size))


def _token_counts(examples: Iterable[Example]) -> dict[int, int]:
    """Count the answers' tokens. The prompts' are listed at 0, since an answer may quote them."""
    answers: Counter[int] = Counter()
    prompts: set[int] = set()
    for example in examples:
        answers.update(example.tokens[example.prompt_length :].tolist())
        prompts.update(example.tokens[: example.prompt_length].tolist())
    return {token: answers[token] for token in itertools.chain(answers, prompts)}
