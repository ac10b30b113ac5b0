"""Our subclasses of the V2 runner's speculator, and how the runner comes to use them.

An extension goes in front of whichever speculator vLLM has for the drafter. The lookup's is in
`lookup.speculator`, and that of `suffix` in `suffix`.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu import model_runner
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
from vllm.v1.worker.gpu.states import RequestState

from ...patching.tools import extend, replaced

# Gives the report once the step's output is on the host.
PendingReport = Callable[[], object]

# vLLM imports a registered speculator by its name. A worker's process has only this one.
Registered: type | None = None


class SpeculatorExtension(BaseSpeculator):  # type: ignore[misc]
    """Our worker calls the methods about a step, since vLLM shows a speculator none of its own."""

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        build = super().__init__
        takes_states = "req_states" in inspect.signature(build).parameters
        build(vllm_config, device, **({"req_states": req_states} if takes_states else {}))

    @classmethod
    def config_for_class(cls, config: VllmConfig) -> VllmConfig:
        """A config with which vLLM's own class for the drafter can be built."""
        return config

    @classmethod
    def keeps_tokens_on_device(cls, config: VllmConfig, by_default: bool) -> bool:
        return by_default

    def before_forward(self, step: SchedulerOutput) -> None:
        """The step's finished and preempted requests still have their slots."""

    def after_forward(self, step: SchedulerOutput) -> None:
        """The step's new requests have their slots, and nothing has been sampled yet."""

    def take_report(self) -> PendingReport | None:
        return None


@contextlib.contextmanager
def extended_speculator(
    config: VllmConfig, extensions: Sequence[type[SpeculatorExtension]]
) -> Iterator[None]:
    """A runner that is made inside this gets a speculator with these extensions in front."""
    if hasattr(config.speculative_config, "speculator_config"):
        _register(config, extensions)
        yield
        return

    # vLLM 0.32 and 0.33 have no hook, and show the speculator's class only by building one.
    def init_speculator(_: VllmConfig, device: torch.device, states: RequestState) -> Any:
        theirs = type(build(extensions[0].config_for_class(config), device, states))
        return extend(theirs, *extensions)(config, device, states)

    def make_states(*, use_dense_all_token_ids: bool, **sizes: Any) -> RequestState:
        on_device = extensions[0].keeps_tokens_on_device(config, use_dense_all_token_ids)
        return RequestState(use_dense_all_token_ids=on_device, **sizes)

    build = model_runner.init_speculator
    with (
        replaced(model_runner, "init_speculator", init_speculator),
        replaced(model_runner, "RequestState", make_states),
    ):
        yield


def _register(config: VllmConfig, extensions: Sequence[type[SpeculatorExtension]]) -> None:
    """Register a method that is the drafter's own in all but its speculator, and switch to it.

    This is done in the worker and not by a plug-in, because only a finished config says which of
    vLLM's speculators the checkpoint needs.
    """
    from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

    global Registered
    method: Any = type(config.speculative_config.speculator_config)
    Registered = extend(resolve_obj_by_qualname(method.speculator_class), *extensions)
    on_device = extensions[0].keeps_tokens_on_device(config, method.prefer_dense_token_history)
    changes = {
        "speculator_class": f"{__name__}.Registered",
        "prefer_dense_token_history": on_device,
    }
    register_speculative_method("draftgate", type(method.__name__, (method,), changes))
    config.speculative_config.custom_method = "draftgate"


class SkippedAtZero(SpeculatorExtension):
    """At K=0, vLLM 0.32 to 0.36 run Gemma 4's assistant, although it has no KV cache to fill."""

    def propose(self, input_batch: InputBatch, *args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.get("num_speculative_tokens") == 0 and not kwargs.get("dummy_run"):
            return self.draft_tokens[: input_batch.num_reqs]  # The runner blanks them.
        return super().propose(input_batch, *args, **kwargs)


class DraftsOnlyK(SpeculatorExtension):
    """In vLLM 0.32 and 0.33, a draft model makes all of its passes, whatever the step's K is."""

    def propose(self, input_batch: InputBatch, *args: Any, **kwargs: Any) -> torch.Tensor:
        k = kwargs.get("num_speculative_tokens")
        passes = self.num_speculative_steps if k is None else max(1, k)
        with replaced(self, "num_speculative_steps", passes):
            super().propose(input_batch, *args, **kwargs)
        return self.draft_tokens[: input_batch.num_reqs]  # The runner blanks those past K.
