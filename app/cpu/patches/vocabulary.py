"""The draft vocabulary on the V1 runner, and in the 8-bit pass of a draft model."""

import torch
from vllm.v1.worker.worker_base import WorkerBase

from ...speculation.vocabulary.rows import KeptRows


class V1VocabularyWorker(WorkerBase):  # type: ignore[misc]
    """It goes in front of `speculation.vocabulary.worker.VocabularyWorker`."""

    def _input_ids(self) -> torch.Tensor:
        return self.model_runner.input_ids.gpu

    def _use_kept_rows(self, drafter: torch.nn.Module) -> None:
        if (quick := getattr(drafter, "quick_llama", None)) is None:
            super()._use_kept_rows(drafter)
            return
        quick.kept_rows = self._kept[quick] = KeptRows(
            lambda: list(map(torch.from_numpy, quick.weights.head)),
            self._recent.last_seen,
            self._vocabulary_size,
        )
