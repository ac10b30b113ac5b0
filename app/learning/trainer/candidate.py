"""The weights in training, beside a copy of those that serve."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from ...training.trainer import schedule
from ...training.trainer.batches import Batch, grouped
from ...training.trainer.examples import Example
from ...training.trainer.job import Models
from ...training.trainer.learner import TRAINEES, Learner
from ...training.trainer.methods.heads import Head
from ...training.trainer.ranks import Ranks
from ...training.trainer.target import STORED, text_config
from ..messages import EXAMPLE_TOKENS
from .gate import Counts
from .intake import Captured
from .vocabulary import follow_traffic

# Training never ends, so its rate cannot fall to 0. The candidate is a moving average of the
# weights over about this many steps, which has the same effect.
_AVERAGED_STEPS = 40
# A new head's rate falls with the square root of its steps, in units of this many.
_DECAY_STEPS = 1000
# DSpark trains this, and it has a row for each token of the draft vocabulary.
_MARKOV_ROWS = "markov_head.markov_w2.weight"


class CandidateWeights:
    def __init__(self, models: Models, ranks: Ranks, steps_since_new: int | None) -> None:
        self._method, self._ranks, self.steps_since_new = models.method, ranks, steps_since_new
        self._learner = Learner(TRAINEES[models.method](models, None), ranks)
        self._steps = 0
        self._average = {name: one.clone() for name, one in self._learner.weights().items()}
        self.batch_tokens = min(ranks.batch_tokens, EXAMPLE_TOKENS)
        num_states = len(self._learner.trainee.target_layers or ()) + 1
        self.state_width: int = num_states * text_config(models).hidden_size
        self.promote()

    def promote(self) -> None:
        """From now on, the candidate as it is now counts as the serving weights."""
        frozen = {name: one.data for name, one in self._learner.tensors().items()}
        self._serving = frozen | {name: one.clone() for name, one in self._average.items()}

    def step(self, examples: list[Example], states: NDArray[np.int16]) -> None:
        self._learner.step(self._batch(examples, states), self._learning_rate())
        self._steps += 1
        if self.steps_since_new is not None:
            self.steps_since_new += 1
        for name, weight in self._learner.weights().items():
            self._average[name].lerp_(weight, 1 / min(1 + self._steps / 4, _AVERAGED_STEPS))

    def follow_vocabulary(self, examples: Iterable[Example]) -> None:
        head = self._learner.trainee
        reorder = follow_traffic(head, examples) if isinstance(head, Head) else None
        if reorder is not None and _MARKOV_ROWS in self._average:
            rows = self._learner.tensors()[_MARKOV_ROWS]
            moments = self._learner.optimizer.state[rows].values()
            for tensor in (rows.data, self._average[_MARKOV_ROWS], *moments):
                if tensor.shape == rows.shape:
                    tensor.copy_(reorder(tensor))

    def score(self, exam: Sequence[Captured]) -> Counts:
        return self._count_accepted(self._average, exam)

    def score_serving(self, exam: Sequence[Captured]) -> Counts:
        return self._count_accepted(self._serving, exam)

    def export(self, folder: Path) -> None:
        with self._learner.using(self._average):
            self._learner.export(folder)

    def _count_accepted(
        self, weights: Mapping[str, torch.Tensor], exam: Sequence[Captured]
    ) -> Counts:
        groups = grouped({n: len(one.states) for n, one in enumerate(exam)}, self.batch_tokens)
        batches = (
            self._batch(
                [exam[n].example for n in group], np.concatenate([exam[n].states for n in group])
            )
            for group in groups
        )
        with self._learner.using(weights):
            return self._learner.count_accepted(batches)[1]

    def _batch(self, examples: list[Example], states: NDArray[np.int16]) -> Batch:
        device = self._ranks.device
        return Batch(examples, device, torch.from_numpy(states).view(STORED).to(device))

    def _learning_rate(self) -> float:
        hidden = self._learner.trainee.model.get_input_embeddings().embedding_dim
        rate = schedule.peak_rate(self._method, False, hidden)
        if self.steps_since_new is not None:
            decay = math.sqrt(1 + self.steps_since_new / _DECAY_STEPS)
            rate = max(rate, schedule.peak_rate(self._method, True, hidden) / decay)
        return rate * schedule.warm_up(self._steps)
