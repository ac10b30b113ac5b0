"""Join the lookup to any speculator of the V2 runner, since vLLM runs one method at a time.

vLLM is configured for the max width, and the drafter proposes no more than its own max K.
"""

import copy
import logging
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pcp_group, get_tp_group
from vllm.model_executor.models.qwen3_dflash2 import DFlashGroupedConv
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.states import RequestState

from ...patching.tools import replaced
from ..config.vllm_config import for_the_drafter
from ..settings import LookupSettings
from ..worker.speculator import PendingReport, SpeculatorExtension
from .merger import DraftMerger

logger = logging.getLogger("vllm.draftgate")  # A worker has only vLLM's log.

# vLLM keeps a row of `max_model_len` tokens for each of `max_num_seqs` requests.
_MAX_DEVICE_HISTORY_BYTES = 2 << 30


class LookupSpeculator(SpeculatorExtension):
    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        # DFlash and its subclasses, such as DSpark, draft a block of the configured K. An
        # autoregressive drafter keeps the max width, because its first pass takes a whole step.
        is_block = isinstance(self, DFlashSpeculator)
        super().__init__(
            for_the_drafter(vllm_config) if is_block else vllm_config, device, req_states
        )
        self._wide_config = vllm_config.speculative_config
        groups = [get_tp_group(), get_pcp_group()]
        self._merger = DraftMerger(LookupSettings.required(vllm_config), req_states, groups)

    @classmethod
    def config_for_class(cls, config: VllmConfig) -> VllmConfig:
        return for_the_drafter(config) if LookupSettings.required(config).drafts_a_block else config

    @classmethod
    def keeps_tokens_on_device(cls, config: VllmConfig, by_default: bool) -> bool:
        """Beside a model drafter, vLLM keeps them in host memory, which a kernel reads slowly."""
        size = 4 * config.scheduler_config.max_num_seqs * config.model_config.max_model_len
        on_device = by_default or size <= _MAX_DEVICE_HISTORY_BYTES
        logger.info(
            "The lookup reads the requests' tokens from %s memory (%d MiB).%s",
            "device" if on_device else "host",
            size >> 20,
            "" if on_device else " Lower --max-num-seqs or --max-model-len to make it faster.",
        )
        return on_device

    def load_model(self, target_model: torch.nn.Module) -> None:
        if not isinstance(self, DFlashSpeculator):
            super().load_model(target_model)
            return
        # Loading resolves the config again, which fails on a GPU if K does not fit the graphs.
        wide = copy.copy(self.vllm_config)
        wide.speculative_config = self._wide_config
        with replaced(self, "vllm_config", wide):
            super().load_model(target_model)
        if self._wide_config.num_speculative_tokens > self.num_speculative_steps:
            # DFlash2's convolutions took the length of a request's block from that config.
            for module in self.model.modules():
                if isinstance(module, DFlashGroupedConv):
                    module.block_size = self.num_query_per_req

    def init_cudagraph_manager(self, *args: Any, **kwargs: Any) -> None:
        """An autoregressive drafter's later passes are one graph for each K, up to its max K."""
        super().init_cudagraph_manager(*args, **kwargs)
        if (manager := getattr(self, "decode_cudagraph_manager", None)) is not None:
            manager.vllm_config = for_the_drafter(manager.vllm_config)

    def before_forward(self, step: SchedulerOutput) -> None:
        self._merger.finish(step)
        super().before_forward(step)

    def after_forward(self, step: SchedulerOutput) -> None:
        super().after_forward(step)
        self._merger.begin(step)

    def propose(
        self,
        input_batch: InputBatch,
        *args: Any,
        num_speculative_tokens: int | None = None,
        **kwargs: Any,
    ) -> torch.Tensor:
        dummy = kwargs.get("dummy_run", False)
        k = self._merger.drafters_k(num_speculative_tokens, dummy)
        # The drafter runs at K=0 too, since the call also keeps its KV cache up to date.
        drafts = super().propose(input_batch, *args, num_speculative_tokens=k, **kwargs)
        if dummy:
            return drafts
        return self._merger.merge(input_batch, drafts[:, :k], num_speculative_tokens)

    def take_report(self) -> PendingReport | None:
        report = self._merger.take_report()
        return report and report.read
