"""vLLM runs one method at a time. This joins lookup drafts to any speculator of the V2 runner.

vLLM's K is the greatest width, and the speculator drafts no more than `LookupSettings.depth`.
"""

import copy
import logging
from typing import Any

from vllm.distributed import get_pcp_group, get_tp_group
from vllm.v1.worker.gpu import model_runner
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator

from .. import messages as wire
from ..config.depth import at_depth
from ..lookup.merger import DraftMerger
from ..output import with_report

logger = logging.getLogger("vllm.draftgate")  # A worker has only vLLM's log.

# vLLM keeps a row of `max_model_len` tokens for each of `max_num_seqs` requests.
_MAX_DEVICE_HISTORY_BYTES = 2 << 30


def apply() -> None:
    runner = model_runner.GPUModelRunner
    build = model_runner.init_speculator
    finish = runner.finish_requests
    add = runner.add_requests
    build_block = DFlashSpeculator.__init__
    merger: DraftMerger  # A worker's process has one runner.

    def init_block(self: Any, vllm_config: Any, device: Any) -> None:
        """DFlash and its subclasses, such as DSpark, draft a block of the configured K."""
        build_block(self, at_depth(vllm_config), device)
        _load_at_width(self, vllm_config.speculative_config)

    def init_speculator(vllm_config: Any, device: Any, req_states: Any) -> Any:
        nonlocal merger
        if (settings := wire.LookupSettings.of(vllm_config)) is None:
            raise RuntimeError("The lookup's settings did not reach the worker.")
        speculator = build(vllm_config, device, req_states)
        merger = DraftMerger(settings, req_states, [get_tp_group(), get_pcp_group()])
        # The runner tests the speculator's class, so its methods are wrapped in place.
        _merge_proposals(speculator, merger)
        _capture_at_depth(speculator)
        return speculator

    def finish_requests(self: Any, scheduler_output: Any) -> None:
        merger.finish(scheduler_output)
        finish(self, scheduler_output)

    def add_requests(self: Any, scheduler_output: Any) -> None:
        add(self, scheduler_output)
        merger.begin(scheduler_output)

    class AsyncOutput(model_runner.AsyncOutput):  # type: ignore[misc]
        """The runner makes one before it drafts, and may then wrap it in other outputs."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self._report = merger.take_report()

        def get_output(self) -> Any:
            # This waits for the step's copy to the host, which is queued after the records' copy.
            output = super().get_output()
            return output if self._report is None else with_report(output, self._report.read())

    DFlashSpeculator.__init__, model_runner.init_speculator = init_block, init_speculator
    runner.finish_requests, runner.add_requests = finish_requests, add_requests
    model_runner.AsyncOutput, model_runner.RequestState = AsyncOutput, _DeviceRequestState


class _DeviceRequestState(model_runner.RequestState):  # type: ignore[misc]
    """Beside a model drafter vLLM keeps the tokens in host memory, which a kernel reads slowly."""

    def __init__(self, *, use_dense_all_token_ids: bool = False, **sizes: Any) -> None:
        size = 4 * sizes["max_num_reqs"] * sizes["max_model_len"]
        on_device = use_dense_all_token_ids or size <= _MAX_DEVICE_HISTORY_BYTES
        logger.info(
            "The lookup reads the requests' tokens from %s memory (%d MiB).%s",
            "device" if on_device else "host",
            size >> 20,
            "" if on_device else " Lower --max-num-seqs or --max-model-len to make it faster.",
        )
        super().__init__(use_dense_all_token_ids=on_device, **sizes)


def _merge_proposals(speculator: Any, merger: DraftMerger) -> None:
    original = speculator.propose

    def propose(
        input_batch: Any, *args: Any, num_speculative_tokens: int | None = None, **kwargs: Any
    ) -> Any:
        dummy = kwargs.get("dummy_run", False)
        depth = merger.depth(num_speculative_tokens, dummy)
        # At depth 0 too, since the call also keeps the drafter's KV cache up to date.
        models = original(input_batch, *args, num_speculative_tokens=depth, **kwargs)
        if dummy:
            return models
        return merger.merge(input_batch, models[:, :depth], num_speculative_tokens)

    speculator.propose = propose


def _load_at_width(speculator: Any, wide: Any) -> None:
    """Loading resolves the config again, and on a GPU that fails if K does not fit the graphs."""
    original = speculator.load_model

    def load_model(target_model: Any) -> None:
        narrow = speculator.vllm_config
        speculator.vllm_config = copy.copy(narrow)
        speculator.vllm_config.speculative_config = wide
        original(target_model)
        speculator.vllm_config = narrow

    speculator.load_model = load_model


def _capture_at_depth(speculator: Any) -> None:
    """An autoregressive speculator keeps vLLM's K, since its first pass takes a whole step.

    Its later passes are one graph for each K in the batch-size table, up to the configured K.
    """
    original = speculator.init_cudagraph_manager

    def init_cudagraph_manager(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if (manager := getattr(speculator, "decode_cudagraph_manager", None)) is not None:
            manager.vllm_config = at_depth(manager.vllm_config)

    speculator.init_cudagraph_manager = init_cudagraph_manager
