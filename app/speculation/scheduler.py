"""vLLM's scheduler, with K set anew in each step. This runs in the engine core."""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.engine.core import EngineCore
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from ..engine_counters import EngineCounters
from .aborted_drafts import ReportingScheduler
from .controller import StepController
from .lookup.messages import LookupCommand, LookupReport
from .lookup.planning.match_acceptance import INITIAL_OVERRIDE_LENGTHS
from .lookup.scheduling import SchedulerLookup
from .messages import DraftOrder, report_of, with_command
from .settings import LookupSettings, SteeringSettings


class SteeredScheduler(ReportingScheduler, Scheduler):
    """Until the first `pin`, the warm-up sets the width, and no step is observed."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._max_k = SteeringSettings.required(self.vllm_config).k_values[-1]
        self._controller: StepController | None = None
        self._lookup: SchedulerLookup | None = None
        self._order = DraftOrder(self._max_k)
        self._warm_up_width: int | None = None
        self._verified_widths: set[int] = set()

    def warm_up(self, width: int) -> list[int]:
        """Verify drafts of this width from now on. Returns the widths seen since the last call."""
        self._warm_up_width, self._order = width, self._warm_up_order(width)
        verified, self._verified_widths = self._verified_widths, set()
        return sorted(verified)

    def pin(self, k: int | None) -> EngineCounters:
        """Fix K, or with None leave it to the policy."""
        if self._controller is None:
            self._warm_up_width, self._controller = None, self._make_controller()
            self._lookup = self._controller.lookup
        self._controller.steering.pin(k)
        return self.counters()

    def expect_acceptance(self, first_rate: float | None) -> None:
        assert self._controller is not None
        self._controller.steering.policy.expect_acceptance(first_rate)

    def counters(self) -> EngineCounters:
        assert self._controller is not None
        counters = self._controller.steering.counters()
        if self._lookup is not None:
            counters["lookup"] = self._lookup.report()
        return counters

    def describe(self) -> dict[str, Any]:
        """This engine's part of the admin route's answer."""
        assert self._controller is not None
        answer = self._controller.steering.report()
        return answer | {"lookup": self._lookup.report()} if self._lookup else answer

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        if self._controller is not None:
            self._controller.prepare()
        step = super().schedule(*args, **kwargs)
        return with_command(step, self._order.command) if step.num_scheduled_tokens else step

    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        """K must be set before `AsyncScheduler` makes the placeholders for the next drafts."""
        if self._controller is None:
            self._note_widths(scheduler_output)
        elif scheduler_output.num_scheduled_tokens:
            self._order = self._controller.choose(scheduler_output)
        scheduler_output.num_spec_tokens_to_schedule = self._num_tokens_to_ask()
        super()._update_after_schedule(scheduler_output)

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if self._controller is None:
            report = report_of(model_runner_output, LookupReport)
            if report is not None and report.failure:  # This fails the start.
                raise RuntimeError(f"The lookup failed in the warm-up, with {report.failure}.")
        elif scheduler_output.num_scheduled_tokens:
            self._controller.observe(scheduler_output, model_runner_output)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if self._lookup is not None:
            self._lookup.attach_counts(outputs.values())
        return outputs

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        if self._lookup is not None:
            self._lookup.finish(request)
        return super()._free_request(request, *args, **kwargs)

    def _make_controller(self) -> StepController:
        return StepController(self)

    def _num_tokens_to_ask(self) -> int:
        return self._order.num_tokens

    def _warm_up_order(self, width: int) -> DraftOrder:
        if not width or LookupSettings.of(self.vllm_config) is None:
            return DraftOrder(width)
        return DraftOrder(width, LookupCommand(min(width, self._max_k), INITIAL_OVERRIDE_LENGTHS))

    def _note_widths(self, step: SchedulerOutput) -> None:
        for req_id, num_tokens in step.num_scheduled_tokens.items():
            if num_tokens == 1 or req_id in step.scheduled_spec_decode_tokens:
                self._verified_widths.add(num_tokens - 1)


class SteeredAsyncScheduler(SteeredScheduler, AsyncScheduler):
    """vLLM logs the name of a custom scheduler, so this one's shows that scheduling is async."""


def _expose(name: str) -> None:
    """vLLM's utility RPC lets the front end call a method of `EngineCore` between two steps."""

    def call(core: EngineCore, *args: float | None) -> Any:
        return getattr(core.scheduler, name)(*args)

    setattr(EngineCore, f"draftgate_{name}", call)


for _name in ("warm_up", "pin", "expect_acceptance", "counters", "describe"):
    _expose(_name)
