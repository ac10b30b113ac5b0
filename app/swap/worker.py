"""The worker's part of a swap. vLLM runs each of these calls between two steps.

A call returns its error as text, because an exception on one rank could end the engine.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.worker_base import WorkerBase

from drafters.checkpoint.checkpoint import load_checkpoint
from drafters.checkpoint.source import Broken, Folder, Unreadable

from ..errors import DraftgateError
from ..patching.tools import replaced
from .checkpoint import read_tensors
from .weights import DrafterWeights, Snapshot

logger = logging.getLogger("vllm.draftgate")  # A worker has only vLLM's log.


def _swap_call(method: Callable[..., None]) -> Callable[..., str | None]:
    @functools.wraps(method)
    def call(self: "SwappingWorker", *args: Any) -> str | None:
        try:
            # Only the last stage of a pipeline has the drafter.
            if (drafter := self.model_runner.get_draft_model()) is not None:
                config = self.vllm_config.speculative_config.draft_model_config
                with torch.inference_mode():
                    method(self, DrafterWeights(drafter, self.get_model(), config), *args)
        except (DraftgateError, Broken, Unreadable) as error:
            return str(error)
        except Exception as error:
            logger.exception("The drafter's weights could not be replaced.")
            return f"A worker failed with {type(error).__name__}. The gateway's log has the cause."
        return None

    return call


class SwappingWorker(WorkerBase):  # type: ignore[misc]
    # The weights from before the swap that is under way, and from before the last finished one.
    _saved: Snapshot | None = None
    _previous: Snapshot | None = None

    @_swap_call
    def draftgate_save_drafter(self, weights: DrafterWeights) -> None:
        self._saved = weights.snapshot()

    @_swap_call
    def draftgate_load_drafter(self, weights: DrafterWeights, folder: str, method: str) -> None:
        tensors = read_tensors(load_checkpoint(Folder(folder)), method)
        config = self.vllm_config.speculative_config.draft_model_config
        try:
            with (
                set_current_vllm_config(self.vllm_config),
                set_default_torch_dtype(config.dtype),
                replaced(config, "model", folder),  # DFlash looks there for a further file.
            ):
                self._load_drafter(weights, tensors)
        except Exception:
            assert self._saved is not None
            weights.restore(self._saved)  # No step may run on half of a checkpoint.
            raise
        self._stage(weights)

    @_swap_call
    def draftgate_load_previous_drafter(self, weights: DrafterWeights) -> None:
        assert self._previous is not None
        weights.restore(self._previous)
        self._stage(weights)

    def draftgate_is_staging_drafter(self) -> bool:
        return self._is_staging()

    @_swap_call
    def draftgate_end_swap(self, weights: DrafterWeights, keep: bool) -> None:
        self._commit(weights, keep)
        self._previous, self._saved = self._saved if keep else self._previous, None

    def _load_drafter(self, weights: DrafterWeights, tensors: dict[str, torch.Tensor]) -> None:
        weights.load(tensors)

    def _stage(self, weights: DrafterWeights) -> None:
        """The drafter's tensors have the new values. On a GPU, they serve from the next step."""
        self._refresh_derived()

    def _is_staging(self) -> bool:
        return False

    def _commit(self, weights: DrafterWeights, keep: bool) -> None:
        if not keep and self._saved is not None:
            weights.restore(self._saved)
            self._refresh_derived()

    def _refresh_derived(self) -> None:
        """DSpark's speculator keeps its own copy of the draft vocabulary, for sampled drafts."""
        speculator = getattr(self.model_runner, "speculator", None)
        if (index := getattr(speculator, "_d2t_scatter_index", None)) is not None:
            assert speculator is not None
            offsets = speculator.model.draft_id_to_target_id
            index.copy_(torch.arange(len(offsets), device=offsets.device) + offsets)
            speculator._draft_scatter_buf.fill_(-torch.inf)
