"""Report the drafts of a sequence that the front end aborts, for a stop string or a disconnect.

vLLM 0.32 to 0.36 send a sequence's counts only with the output that finishes it, and an aborted
one has none. So it gets an output with no tokens, which vLLM's front end ignores.
"""

from typing import TYPE_CHECKING, Any, Self

from vllm.config import VllmConfig
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import SchedulerInterface
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from ..patching.tools import extend
from .settings import HookSettings

# A user's scheduler need not derive from vLLM's `Scheduler`, so that is our base only for mypy.
if TYPE_CHECKING:
    _Base = Scheduler
else:
    _Base = SchedulerInterface


class ReportingScheduler(_Base):
    """The `scheduler_cls` of every engine with a drafter, or the base of that class."""

    def __new__(cls, *, vllm_config: VllmConfig, **_: Any) -> Self:
        """Extend the scheduler that would have run: the user's, or one of vLLM's two."""
        hooks = HookSettings.required(vllm_config)
        if (name := hooks.scheduler_cls) is not None:
            chosen = resolve_obj_by_qualname(name)
        else:
            chosen = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
        mixins = map(resolve_obj_by_qualname, hooks.scheduler_mixins)
        scheduler: Self = super().__new__(extend(chosen, *mixins, cls))
        return scheduler

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._aborted_with_drafts: list[Request] = []

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        if request.status == RequestStatus.FINISHED_ABORTED and request.spec_decode_metrics:
            self._aborted_with_drafts.append(request)
        return super()._free_request(request, *args, **kwargs)

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        """vLLM runs a step after every abort, even with nothing left to schedule."""
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        while self._aborted_with_drafts:
            request = self._aborted_with_drafts.pop()
            report = EngineCoreOutput(
                request.request_id, [], spec_decode_metrics=request.spec_decode_metrics
            )
            outputs.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(report)
        return outputs
