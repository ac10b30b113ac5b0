"""vLLM's worker, which applies our patches and puts our speculator and sampler in place.

vLLM's CPU worker must be imported before any of the GPU's modules, since it replaces parts of them.
So this module imports none at its top, and ours that do are imported by name, later.
"""

from typing import TYPE_CHECKING, Any, Self

import torch
from vllm.config import VllmConfig
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.worker_base import WorkerBase

from ... import PACKAGE
from ...patching.patch import Hook, Patch
from ...patching.tools import extend
from .. import platform
from ..messages import with_report
from ..settings import HookSettings

if TYPE_CHECKING:
    from .speculator import PendingReport, SpeculatorExtension


class Worker(WorkerBase):  # type: ignore[misc]
    def __new__(cls, *, vllm_config: VllmConfig, **_: Any) -> Self:
        """Extend the worker that would have run: the device's, or the user's."""
        chosen = resolve_obj_by_qualname(HookSettings.required(vllm_config).worker_cls)
        worker: Self = super().__new__(extend(chosen, *_code(_patches(vllm_config), "worker"), cls))
        return worker

    def __init__(self, *, vllm_config: VllmConfig, **options: Any) -> None:
        self._patches = _patches(vllm_config)
        for patch in self._patches:
            # The API process reports the patch as on, but checked only the vLLM on its own node.
            if obstacle := patch.obstacle():
                raise RuntimeError(
                    f"This worker cannot start, because {obstacle}. Use one image on every node."
                )
        for apply in _code(self._patches, hook=None):
            apply()
        self._our_speculator: SpeculatorExtension | None = None
        super().__init__(vllm_config=vllm_config, **options)

    def init_device(self) -> None:
        """vLLM makes the model runner here, and the runner makes its speculator."""
        if not (extensions := _code(self._patches, "speculator")):
            super().init_device()
            return
        from .speculator import extended_speculator

        with extended_speculator(self.vllm_config, extensions):
            super().init_device()
        # Only the last stage of a pipeline has a speculator.
        self._our_speculator = speculator = self.model_runner.speculator
        if speculator is not None and not isinstance(speculator, extensions[0]):
            raise RuntimeError("vLLM's model runner did not make its speculator from our class.")

    def load_model(self, **options: Any) -> None:
        """The runner makes its rejection sampler once it has the model."""
        super().load_model(**options)
        extensions = _code(self._patches, "sampler")
        if extensions and (sampler := self.model_runner.rejection_sampler) is not None:
            self.model_runner.rejection_sampler = extend(type(sampler), *extensions)(sampler)

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        if (speculator := self._our_speculator) is None:
            return super().execute_model(scheduler_output)
        with torch.inference_mode():
            speculator.before_forward(scheduler_output)
            output = super().execute_model(scheduler_output)
            speculator.after_forward(scheduler_output)
        return output

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        # The report is on the drafts that this step verifies, so it is taken before the next
        # drafts are made.
        report = self._our_speculator.take_report() if self._our_speculator else None
        output = super().sample_tokens(*args, **kwargs)
        if report is None or not isinstance(output, AsyncModelRunnerOutput):
            return output
        return _OutputWithReport(output, report)

    def profile(self, *args: Any, **kwargs: Any) -> Any:
        """vLLM looks for this method on the class that `worker_cls` names."""
        return super().profile(*args, **kwargs)


def _patches(config: VllmConfig) -> list[Patch]:
    return [platform.current().patches[n] for n in HookSettings.required(config).worker_patches]


def _code(patches: list[Patch], hook: Hook | None) -> list[Any]:
    names = (patch.code for patch in patches if patch.hook == hook)
    return [resolve_obj_by_qualname(f"{PACKAGE}.{name}") for name in names]


class _OutputWithReport(AsyncModelRunnerOutput):
    def __init__(self, output: AsyncModelRunnerOutput, report: "PendingReport") -> None:
        self._output, self._report = output, report

    def get_output(self) -> ModelRunnerOutput:
        # This waits for the step's copy to the host, which is queued after the report's copy.
        output = self._output.get_output()
        return with_report(output, self._report())

    def get_kv_connector_output(self) -> Any:
        """vLLM has this method from 0.34."""
        return self._output.get_kv_connector_output()  # type: ignore[attr-defined]
