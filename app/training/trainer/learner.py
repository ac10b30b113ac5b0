"""Train and evaluate a drafter, one batch at a time. The caller owns the data, files and time."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from numpy.typing import NDArray

from ...errors import DraftgateError
from .batches import Batch
from .methods import Trainee
from .methods.draft_model import DraftModel
from .methods.heads import BlockHead, Eagle3Head
from .methods.mtp import MtpHead
from .ranks import Ranks

TRAINEES: dict[str, type[Trainee]] = {
    "eagle3": Eagle3Head,
    "dflash": BlockHead,
    "dspark": BlockHead,
    "mtp": MtpHead,
    "draft-model": DraftModel,
}


class Diverged(DraftgateError):
    pass


class Learner:
    def __init__(self, trainee: Trainee, ranks: Ranks) -> None:
        self.trainee, self._ranks = trainee, ranks
        trainee.model.to(ranks.device)
        self._trained = trainee.trained()
        self._autocast = partial(torch.autocast, ranks.device.type, torch.bfloat16, ranks.on_gpu)
        self.optimizer = torch.optim.AdamW(
            self._trained.values(), betas=(0.9, 0.95), weight_decay=0.01, fused=True
        )

    def step(self, batch: Batch, learning_rate: float) -> float:
        """Update the weights, and return the batch's loss. Every rank must call it."""
        with self._autocast():
            loss = self.trainee.loss(batch)
        loss.backward()
        self._ranks.average_gradients(self._trained.values())
        if not torch.nn.utils.clip_grad_norm_(self._trained.values(), 1.0).isfinite():
            raise Diverged(
                "Training diverged: a gradient is infinite or NaN. "
                "Train again with a lower --learning-rate."
            )
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(loss.item())

    def evaluate(self, batches: Iterable[Batch]) -> tuple[float, list[float]]:
        """Return the mean loss, and the acceptance rate at each position of a draft."""
        loss, by_example = self.count_accepted(batches)
        counts = by_example.sum(0)
        return loss, (counts[1:] / max(1, counts[0])).tolist()

    def count_accepted(self, batches: Iterable[Batch]) -> tuple[float, NDArray[np.int64]]:
        """Return the mean loss, and a row of `Example.count_accepted` for each example."""
        losses, counts = [], []
        for batch in batches:
            with torch.no_grad(), self._autocast():
                loss, drafts = self.trainee.evaluate(batch)
            losses.append(loss)
            by_example = drafts[: sum(batch.lengths)].cpu().split(batch.lengths)
            for example, rows in zip(batch.examples, by_example, strict=True):
                counts.append(example.count_accepted(rows.numpy()))
        return fmean(losses), np.stack(counts)

    def weights(self) -> dict[str, torch.Tensor]:
        """Only the weights that are trained. They are not copies, so the next step changes them."""
        return {name: one.detach() for name, one in self._trained.items()}

    def load_weights(self, weights: Mapping[str, torch.Tensor]) -> None:
        self.trainee.model.load_state_dict(weights, strict=False)

    def tensors(self) -> dict[str, torch.Tensor]:
        """Every parameter and buffer of the model."""
        model = self.trainee.model
        return dict(model.named_parameters()) | dict(model.named_buffers())

    @contextlib.contextmanager
    def using(self, values: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """Within the block, the model has these values in place of its own. Nothing is copied."""
        tensors = self.tensors()
        own = {name: tensors[name].data for name in values}
        try:
            for name, value in values.items():
                tensors[name].data = value
            yield
        finally:
            for name, value in own.items():
                tensors[name].data = value

    def export(self, folder: Path) -> None:
        """Write a checkpoint that vLLM loads. Training can go on afterwards."""
        dtype, parameters = self.trainee.stored_dtype, self.trainee.model.named_parameters()
        with self.using({name: one.detach().to("cpu", dtype) for name, one in parameters}):
            self.trainee.export(folder)
