"""Have the drafter compute its logits from the kept rows, and keep those up with the traffic."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.worker_base import WorkerBase

from ..settings import VocabularySettings
from .rows import KeptRows, RecentTokens

logger = logging.getLogger("vllm.draftgate")  # A worker has only vLLM's log.

# The steps between two refreshes, each of which costs about as much as two passes of the kept rows.
# A new prompt's names are likely to be in its answer, so the shorter wait applies after one.
_STEPS_AFTER_A_PROMPT, _STEPS = 8, 32


class VocabularyWorker(WorkerBase):  # type: ignore[misc]
    # None where there is no drafter, as in the earlier stages of a pipeline.
    _recent: RecentTokens | None = None

    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        if (drafter := self.model_runner.get_draft_model()) is None:
            return
        config = self.vllm_config.speculative_config.draft_model_config
        self._recent = RecentTokens(config.get_vocab_size(), self.device)
        self._vocabulary_size = VocabularySettings.required(self.vllm_config).size
        # By head. It is None for a head that stays whole.
        self._kept: dict[object, KeptRows | None] = {}
        self._refreshed_at, self._has_new_prompt = -_STEPS, False
        self._use_kept_rows(drafter)

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        """The target's input has each prompt, and each token that it gave in the step before."""
        output = super().execute_model(scheduler_output)
        if self._recent is not None and self.model_runner.execute_model_state is not None:
            self._has_new_prompt |= bool(scheduler_output.scheduled_new_reqs)
            with torch.inference_mode():
                self._recent.note(self._input_ids()[: scheduler_output.total_num_scheduled_tokens])
                self._refresh_if_due(self._recent.step)
        return output

    def _input_ids(self) -> torch.Tensor:
        return self.model_runner.execute_model_state.input_batch.input_ids

    def _refresh_if_due(self, step: int) -> None:
        if step - self._refreshed_at >= (_STEPS_AFTER_A_PROMPT if self._has_new_prompt else _STEPS):
            self._refreshed_at, self._has_new_prompt = step, False
            for kept in filter(None, self._kept.values()):
                kept.refresh()

    def _use_kept_rows(self, drafter: torch.nn.Module) -> None:
        """MTP shares its head with the target, but has a logits processor of its own."""
        own = {*drafter.modules()} - {*self.get_model().modules()}
        processors = [module for module in own if isinstance(module, LogitsProcessor)]
        if not processors:
            logger.warning("This drafter computes its logits by itself, so its head stays whole.")
        for processor in processors:
            processor._apply_head = partial(self._apply_head, processor._apply_head)

    def _apply_head(
        self,
        whole: Callable[..., torch.Tensor],
        head: torch.nn.Module,
        hidden: torch.Tensor,
        bias: torch.Tensor | None,
    ) -> torch.Tensor:
        """vLLM first calls this as it profiles, before it sizes the KV cache or captures graphs."""
        if head not in self._kept:
            self._kept[head] = self._rows_to_keep(head, hidden, bias)
        if (kept := self._kept[head]) is None:
            return whole(head, hidden, bias)
        return kept.spread(torch.nn.functional.linear(hidden, *kept.tensors))

    def _rows_to_keep(
        self, head: torch.nn.Module, hidden: torch.Tensor, bias: torch.Tensor | None
    ) -> KeptRows | None:
        plain = isinstance(head.quant_method, UnquantizedEmbeddingMethod | UnquantizedLinearMethod)
        if not (plain and head.weight.numel() and head.weight.dtype == hidden.dtype):
            logger.warning("The drafter's head is quantized or packed, so it stays whole.")
            return None
        assert self._recent is not None
        shard = head.shard_indices
        last_seen = self._recent.last_seen[shard.org_vocab_start_index : shard.org_vocab_end_index]
        size = min(self._vocabulary_size, len(last_seen))
        logger.info("The drafter drafts from %d of its head's %d rows.", size, len(last_seen))
        return KeptRows(
            lambda: [t.data for t in (head.weight, bias) if t is not None], last_seen, size
        )
