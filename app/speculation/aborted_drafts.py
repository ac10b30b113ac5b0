"""Report the drafts of a sequence that the front end aborts, for a stop string or a disconnect.

vLLM 0.32 to 0.36 send a sequence's counts only with the output that finishes it, and an aborted
one has none. So it gets an output with no tokens, which vLLM's front end ignores.
"""

from typing import Any

from vllm.config import SchedulerConfig
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.request import RequestStatus


def report_aborted_drafts(config: Any) -> None:
    if config.speculative_config is not None:
        config.scheduler_config.__class__ = ReportingSchedulerConfig


class ReportingSchedulerConfig(SchedulerConfig):  # type: ignore[misc]
    """A subclass, so that the patch reaches each engine core, and extends any scheduler."""

    def get_scheduler_cls(self) -> type:
        scheduler = super().get_scheduler_cls()
        return type(scheduler.__name__, (_ReportsAborts, scheduler), {})


class _ReportsAborts:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._draftgate_aborted: list[Any] = []

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        if request.status == RequestStatus.FINISHED_ABORTED and request.spec_decode_metrics:
            self._draftgate_aborted.append(request)
        return super()._free_request(request, *args, **kwargs)  # type: ignore[misc]

    def update_from_output(self, *args: Any, **kwargs: Any) -> Any:
        """vLLM runs a step after every abort, even with nothing left to schedule."""
        outputs = super().update_from_output(*args, **kwargs)  # type: ignore[misc]
        while self._draftgate_aborted:
            request = self._draftgate_aborted.pop()
            report = EngineCoreOutput(
                request.request_id, [], spec_decode_metrics=request.spec_decode_metrics
            )
            outputs.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(report)
        return outputs
