"""What the drafters of `speculators` have in common. They read the target's hidden states."""

import argparse
import itertools
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from speculators import SpeculatorModel
from speculators.train.cli import build_draft_model
from speculators.train.config import TrainConfig
from speculators.train.vocab_mapping import build_vocab_mappings_from_distribution

from ..batches import Batch
from ..examples import Example
from ..job import Job
from ..target import text_config
from .base import Trainee
from .published import load_head

_LARGEST_VOCABULARY = 32_000
_VOCABULARY_STEP = 64  # vLLM pads an output head to a multiple of this.
_USUAL_LAYERS_FROM = 8


class Head(Trainee):
    def __init__(self, job: Job, examples: Iterable[Example] | None) -> None:
        self._job, self._target = job, text_config(job)
        settings = {
            "speculator_type": job.options.method,
            "verifier_name_or_path": str(job.target),
            "trust_remote_code": job.trust_remote_code,
            # These two run on any device, and compile nothing.
            "draft_attn_impl": "sdpa",
            "loss_implementation": "eager",
        }
        self._settings = TrainConfig.from_flat(settings | self.shape()).flatten()
        self.model = self.build(examples).float()
        self.target_layers = self.model.target_layer_ids
        # The target applies its own last norm, whose kind `speculators` would have to guess.
        self.model.verifier_norm = torch.nn.Identity()
        self.arguments, _ = self.model.get_trainer_kwargs(**self._settings)

    @abstractmethod
    def shape(self) -> dict[str, Any]:
        """The settings of a new drafter that differ from the defaults of `speculators`."""

    def build(self, examples: Iterable[Example] | None) -> Any:
        if self._job.start_from:
            return load_head(self._job.start_from, self._job)
        depth, vocabulary = self._target.num_hidden_layers, self._target.vocab_size
        settings = argparse.Namespace(**self._settings)
        if depth < _USUAL_LAYERS_FROM:
            settings.target_layer_ids = list(range(max(0, depth - 3), depth))
        counts = token_counts(examples) if examples else dict.fromkeys(range(vocabulary), 1)
        size = min(len(counts) + -len(counts) % _VOCABULARY_STEP, _LARGEST_VOCABULARY, vocabulary)
        d2t, t2d = build_vocab_mappings_from_distribution(counts, size, vocabulary)
        model_class = SpeculatorModel.registry[self._job.options.method]
        return build_draft_model(settings, model_class, t2d, d2t, size)

    def inputs(self, batch: Batch, states: torch.Tensor | None) -> dict[str, torch.Tensor]:
        """The models make no draft at their last tokens, so these are padding."""
        assert states is not None
        padding, width = self.positions + 2, self._target.hidden_size
        states = torch.nn.functional.pad(states.float(), (0, 0, 0, padding))[None]
        return batch.packed(padding) | {
            "hidden_states": states[..., :-width],
            "verifier_last_hidden_states": states[..., -width:],
        }

    def loss(self, batch: Batch, states: torch.Tensor | None) -> torch.Tensor:
        return self.model(**self.inputs(batch, states), **self.arguments)[1]

    def target_ids(self, draft_ids: torch.Tensor) -> torch.Tensor:
        return draft_ids if self.model.d2t is None else draft_ids + self.model.d2t[draft_ids]

    def export(self, folder: Path) -> None:
        self.model.config.speculators_config.verifier.name_or_path = self._job.target_name
        self.model.to(self._target.dtype or torch.bfloat16).save_pretrained(folder)


def token_counts(examples: Iterable[Example]) -> dict[int, int]:
    """The answers' tokens, and below them those of the prompts, which an answer may quote."""
    answers: Counter[int] = Counter()
    prompts: set[int] = set()
    for example in examples:
        answers.update(example.tokens[example.prompt_length :].tolist())
        prompts.update(example.tokens[: example.prompt_length].tolist())
    return {token: answers[token] for token in itertools.chain(answers, prompts)}
