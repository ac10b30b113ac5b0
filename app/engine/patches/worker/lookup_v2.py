"""vLLM runs one method at a time. This joins lookup drafts to any speculator of the V2 runner.

vLLM's K is the greatest width, and the speculator drafts no more than `LookupSettings.depth`.
"""

import copy
from typing import Any

from vllm.v1.worker.gpu import model_runner
from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator

from ...messages import wire
from ...messages.output import with_report
from ...worker.lookup.merger import DraftMerger

_MERGER = "draftgate_merger"


def apply() -> None:
    runner = model_runner.GPUModelRunner
    build = model_runner.init_speculator
    finish = runner.finish_requests
    add = runner.add_requests
    sample = runner.sample_tokens
    get = AsyncOutput.get_output
    build_block = DFlashSpeculator.__init__

    def init_block(self: Any, vllm_config: Any, device: Any) -> None:
        """DFlash and its subclasses, such as DSpark, draft a block of the configured K."""
        build_block(self, _at_depth(vllm_config), device)
        _load_at_width(self, vllm_config.speculative_config)

    def init_speculator(vllm_config: Any, device: Any, req_states: Any) -> Any:
        speculator = build(vllm_config, device, req_states)
        merger = DraftMerger(_settings(vllm_config), req_states)
        # The runner tests the speculator's class, so its methods are wrapped in place.
        setattr(speculator, _MERGER, merger)
        _merge_proposals(speculator, merger)
        _capture_at_depth(speculator)
        return speculator

    def finish_requests(self: Any, scheduler_output: Any) -> None:
        getattr(self.speculator, _MERGER).finish(scheduler_output)
        finish(self, scheduler_output)

    def add_requests(self: Any, scheduler_output: Any) -> None:
        add(self, scheduler_output)
        getattr(self.speculator, _MERGER).begin(scheduler_output)

    def sample_tokens(self: Any, grammar_output: Any) -> Any:
        output = sample(self, grammar_output)
        if isinstance(output, AsyncOutput):
            setattr(output, wire.REPORT, getattr(self.speculator, _MERGER).report())
        return output

    def get_output(self: Any) -> Any:
        output = get(self)
        # `get` waited for this step's copy to the host, which is queued after the records' copy.
        pending = getattr(self, wire.REPORT, None)
        return output if pending is None else with_report(output, pending.read())

    DFlashSpeculator.__init__, model_runner.init_speculator = init_block, init_speculator
    runner.finish_requests, runner.add_requests = finish_requests, add_requests
    runner.sample_tokens, AsyncOutput.get_output = sample_tokens, get_output
    if hasattr(runner, "_get_num_drafted_and_verified"):
        _count_verified_only(runner)


def _count_verified_only(runner: Any) -> None:
    """vLLM 0.35 would count every column as drafted, also those that the scheduler cut off."""
    original = runner._get_num_drafted_and_verified

    def count(self: Any, input_batch: Any) -> tuple[Any, Any]:
        _, verified = original(self, input_batch)
        return verified, verified

    runner._get_num_drafted_and_verified = count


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
            manager.vllm_config = _at_depth(manager.vllm_config)

    speculator.init_cudagraph_manager = init_cudagraph_manager


def _at_depth(config: Any) -> Any:
    """vLLM cuts the rows of the batch-size table to this K as it reads them."""
    narrow = copy.copy(config)
    narrow.speculative_config = copy.copy(config.speculative_config)
    narrow.speculative_config.num_speculative_tokens = _settings(config).depth
    return narrow


def _settings(config: Any) -> wire.LookupSettings:
    settings = wire.LookupSettings.of(config)
    if settings is None:
        raise RuntimeError("The lookup's settings did not reach the worker.")
    return settings
