"""vLLM's two schedulers, with K set anew in each step."""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore

from ..cpu import controllers as cpu
from ..patching.compat import uses_v1_runner
from . import messages as wire
from .controller import StepController
from .lookup.planning.match_acceptance import INITIAL_OVERRIDE_LENGTHS
from .lookup.scheduling import SchedulerLookup


class SteeredScheduler(Scheduler):  # type: ignore[misc]
    """Until the first `steer`, the warm-up sets the width, and no step is observed."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self.vllm_config
        self._controller: StepController | None = None
        self._lookup: SchedulerLookup | None = None
        settings = wire.LookupSettings.of(config)
        self._max_depth: int = settings.depth if settings else self.num_spec_tokens
        self._num_draft_tokens = self._max_depth
        self._warm_up_width: int | None = None
        self._verified_widths: set[int] = set()
        # vLLM's V1 suffix proposer asserts K == num_speculative_tokens. So it is asked for the
        # maximum, and its drafts are truncated in `update_draft_token_ids`.
        is_suffix = config.speculative_config.method == "suffix"
        self._drafts_in_full = is_suffix and uses_v1_runner(config)

    def warm_up(self, width: int) -> list[int]:
        """Verify drafts of this width from now on. Returns the widths seen since the last call."""
        self._num_draft_tokens = self._warm_up_width = width
        verified, self._verified_widths = self._verified_widths, set()
        return sorted(verified)

    def steer(self, command: dict[str, Any]) -> dict[str, Any]:
        """Answer a command from `engine.frontend.scheduler_rpc`."""
        if self._controller is None:
            self._warm_up_width = None
            kind = cpu.controller_class(self.vllm_config) or StepController
            self._controller = kind(self, command["choices"], command["fixed"])
            self._lookup = self._controller.lookup
        steering = self._controller.steering
        if "pin" in command:
            steering.pin(command["pin"])
        answer = steering.report() if command.get("report") else steering.counters()
        return answer | {"lookup": self._lookup.report()} if self._lookup else answer

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if self._lookup is not None:
            self._lookup.set_width()
        return super().schedule(*args, **kwargs)

    def _update_after_schedule(self, scheduler_output: Any) -> None:
        if self._controller is not None and scheduler_output.num_scheduled_tokens:
            self._num_draft_tokens = self._controller.choose(scheduler_output)
        asked = self._num_draft_tokens
        if self._warm_up_width is not None:
            asked = self._schedule_warm_up(scheduler_output, self._warm_up_width)
        if self._drafts_in_full:
            asked = self.num_spec_tokens
        scheduler_output.num_spec_tokens_to_schedule = asked
        super()._update_after_schedule(scheduler_output)

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        if self._controller is None:
            report = getattr(model_runner_output, wire.REPORT, None)
            if report is not None and report.failure:  # This fails the start.
                raise RuntimeError(f"The lookup failed in the warm-up, with {report.failure}.")
        elif scheduler_output.num_scheduled_tokens:
            self._controller.observe(scheduler_output, model_runner_output)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if self._lookup is not None:
            self._lookup.attach_prediction_counts(outputs)
        return outputs

    def update_draft_token_ids(self, draft_token_ids: Any) -> None:
        drafts, limit = draft_token_ids.draft_token_ids, self._num_draft_tokens
        if self._warm_up_width is not None and uses_v1_runner(self.vllm_config):
            # Pad to the width, because n-gram may find too little and the lookup has not started.
            drafts = [[*draft, *[0] * limit] for draft in drafts]
        # Suffix drafts are longer than K. So are the zeros that V1 gives past a drafter's context.
        if max(map(len, drafts), default=0) > limit:
            draft_token_ids.draft_token_ids = [draft[:limit] for draft in drafts]
        if self._controller is not None:  # Before vLLM checks the drafts against the grammar.
            self._controller.edit_drafts(draft_token_ids)
        super().update_draft_token_ids(draft_token_ids)

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        if self._lookup is not None:
            self._lookup.finish(request)
        return super()._free_request(request, *args, **kwargs)

    def _schedule_warm_up(self, scheduled: Any, width: int) -> int:
        """Returns how many draft tokens to ask the worker for."""
        drafts = scheduled.scheduled_spec_decode_tokens
        for req_id, num_tokens in scheduled.num_scheduled_tokens.items():
            if num_tokens == 1 or req_id in drafts:
                self._verified_widths.add(num_tokens - 1)
        depth = min(width, self._max_depth)
        if uses_v1_runner(self.vllm_config):
            return depth
        if width and wire.LookupSettings.of(self.vllm_config):
            setattr(scheduled, wire.COMMAND, wire.LookupCommand(depth, INITIAL_OVERRIDE_LENGTHS))
        return width


class SteeredAsyncScheduler(SteeredScheduler, AsyncScheduler):  # type: ignore[misc]
    """K is set before `AsyncScheduler` makes the placeholders for the next drafts."""


def _steer(core: Any, command: dict[str, Any]) -> dict[str, Any]:
    answer: dict[str, Any] = core.scheduler.steer(command)
    return answer


def _warm_up(core: Any, width: int) -> list[int]:
    verified: list[int] = core.scheduler.warm_up(width)
    return verified


# vLLM's utility RPC lets the front end call any method of `EngineCore`, between two steps.
EngineCore.draftgate_steer = _steer
EngineCore.draftgate_warm_up = _warm_up
