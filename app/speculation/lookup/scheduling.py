"""The lookup's part in each step of the scheduler. An error in here only turns the lookup off.

On the V1 runner the drafts pass through the scheduler, so `HostLookup` searches here. On V2 the
worker searches, and `DeviceLookup` only sets the depth and the width.
"""

import logging
from collections.abc import Mapping
from typing import Any

from ...cpu.policy.host_planner import HostPlanner
from ...cpu.policy.searches import DraftLimits, Searches
from ...patching.compat import drafts_late
from .. import messages as wire
from ..policy import Steering, Step
from ..step_stats import discount_padding, read_verified_drafts
from .planning.device_planner import DevicePlanner
from .planning.planner import EngineTraits, LookupPlanner, StepReview

logger = logging.getLogger("vllm.draftgate")


class _Guard:
    """An exception inside `with` turns the lookup off. A generator would cost more in each step."""

    def __init__(self, planner: LookupPlanner) -> None:
        self._planner = planner

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if not isinstance(error, Exception):
            return False
        if self._planner.fail(type(error).__name__):
            logger.exception("The lookup failed, and is off until the gateway restarts.")
        return True


class SchedulerLookup:
    def __init__(
        self, scheduler: Any, settings: wire.LookupSettings, planner: LookupPlanner
    ) -> None:
        self._scheduler, self._settings, self._planner = scheduler, settings, planner
        self._guard = _Guard(planner)
        self._predicted: dict[str, tuple[int, int]] = {}
        # The requests that the step being scheduled drafts for.
        self._req_ids: list[str] = []

    def report(self) -> dict[str, Any]:
        return self._planner.report()

    def set_width(self) -> None:
        """Called before a step is scheduled."""

    def depth(self, scheduled: Any) -> int | None:
        with self._guard:
            if self._planner.active:
                self._req_ids = self._drafted_for(scheduled)
                return self._planner.depth(self._req_ids)
        return None

    def command_worker(self, scheduled: Any, depth: int) -> int:
        """Tell the worker what to draft. Returns how many draft tokens to ask it for."""
        with self._guard:
            if not self._planner.has_failed:
                self._planner.scheduled(depth)
                return self._command_worker(scheduled, depth)
        return depth

    def review(self, step: Step, scheduled: Any, output: Any) -> StepReview | None:
        with self._guard:
            self._read_worker_report(output)
            if not self._planner.has_failed:
                review = self._planner.review(step, read_verified_drafts(scheduled, output))
                self._predicted = review.grades.predicted
                return review
        self._planner.tracker.counts.add("model", sum(step.verified), sum(step.accepted))
        return None

    def observe_time(self, seconds: float) -> None:
        with self._guard:
            self._planner.observe_time(seconds)

    def attach_prediction_counts(self, outputs: Mapping[int, Any]) -> None:
        predicted, self._predicted = self._predicted, {}
        for output in (one for some in outputs.values() if predicted for one in some.outputs):
            if counts := predicted.get(output.request_id):
                accepted = min(counts[1], len(output.new_token_ids))
                header = {wire.COUNTS: f"{accepted},{counts[0] - accepted}"}
                output.trace_headers = {**(output.trace_headers or {}), **header}

    def merge(self, drafts: Any) -> None:
        """Called where the model's drafts pass through the scheduler."""

    def finish(self, request: Any) -> None:
        self._planner.remove(request.request_id)

    def _command_worker(self, scheduled: Any, depth: int) -> int:
        return depth

    def _read_worker_report(self, output: Any) -> None:
        """Called before a step is graded."""

    def _drafted_for(self, scheduled: Any) -> list[str]:
        """The requests whose prefill is complete by the end of this step."""
        requests, drafts = self._scheduler.requests, scheduled.scheduled_spec_decode_tokens
        req_ids = [
            req_id
            for req_id, num_tokens in scheduled.num_scheduled_tokens.items()
            if req_id in drafts
            or (request := requests[req_id]).num_computed_tokens + num_tokens >= request.num_tokens
        ]
        self._track(req_ids)
        return req_ids

    def _track(self, req_ids: list[str]) -> None:
        for req_id in self._planner.to_track(req_ids):
            params = self._scheduler.requests[req_id].sampling_params
            self._planner.tracker.add(req_id, wire.PREDICTION in wire.extra_args(params))


class DeviceLookup(SchedulerLookup):
    _planner: DevicePlanner

    def __init__(self, scheduler: Any, steering: Steering, settings: wire.LookupSettings) -> None:
        engine = EngineTraits(
            lag=2 if scheduler.scheduler_config.async_scheduling else 1,
            drafts_late=drafts_late(scheduler.vllm_config),
            drafts_a_block=settings.drafts_a_block,
            graph_tokens=settings.graph_tokens,
            max_tokens=scheduler.max_num_scheduled_tokens,
        )
        planner = DevicePlanner(
            steering, settings.widths, settings.with_fixed_k, engine, scheduler.requests
        )
        super().__init__(scheduler, settings, planner)
        self._depth = 0

    def set_width(self) -> None:
        """The worker always proposes the widest draft. Trim it now, when more steps are known."""
        width = depth = self._depth
        wide = [r for r in self._scheduler.running if len(r.spec_token_ids) > depth]
        with self._guard:
            if wide and self._planner.active:
                width = self._planner.width(len(wide))
        # vLLM gives all requests the same list of placeholders, which must not be changed in place.
        whole = trimmed = None
        for request in wide:
            if request.spec_token_ids is not whole:
                whole, trimmed = request.spec_token_ids, request.spec_token_ids[:width]
            request.spec_token_ids = trimmed

    def review(self, step: Step, scheduled: Any, output: Any) -> StepReview | None:
        review = super().review(step, scheduled, output)
        with self._guard:
            discount_padding(scheduled, output, review.grades.padding if review else {})
        return review

    def command_worker(self, scheduled: Any, depth: int) -> int:
        self._depth = depth
        return super().command_worker(scheduled, depth)

    def _command_worker(self, scheduled: Any, depth: int) -> int:
        if not self._planner.active:
            return depth
        override_lengths = tuple(self._planner.tracker.acceptance.override_lengths)
        setattr(scheduled, wire.COMMAND, wire.LookupCommand(depth, override_lengths))
        return self._settings.widths[-1]

    def _read_worker_report(self, output: Any) -> None:
        if (report := getattr(output, wire.REPORT, None)) is None or self._planner.has_failed:
            return
        if report.failure:
            self._planner.fail(report.failure)
            return
        self._planner.records.add(report.req_ids, report.rows())


class HostLookup(SchedulerLookup):
    _planner: HostPlanner

    def __init__(
        self,
        scheduler: Any,
        steering: Steering,
        settings: wire.LookupSettings,
        planner: HostPlanner | None = None,
    ) -> None:
        width, engine = settings.widths[-1], EngineTraits(drafts_a_block=settings.drafts_a_block)
        planner = planner or HostPlanner(steering, width, settings.with_fixed_k, engine)
        super().__init__(scheduler, settings, planner)
        vocab_size = scheduler.vllm_config.model_config.get_vocab_size()
        self._searches = Searches(width, vocab_size, settings.shared)

    def merge(self, drafts: Any) -> None:
        if not self._planner.active:
            return
        with self._guard:
            merged, override_lengths = {}, self._planner.tracker.acceptance.override_lengths
            for req_id, model in zip(drafts.req_ids, drafts.draft_token_ids, strict=False):
                request = self._scheduler.requests.get(req_id)
                if request is None or request.is_finished() or request.is_prefill_chunk:
                    continue
                self._start(request)
                merged[req_id] = self._searches.draft(
                    req_id, request.all_token_ids, model, override_lengths, _limits(request)
                )
            lengths = self._planner.lengths(merged)
            drafts.draft_token_ids = [
                merged[req_id].tokens[: lengths[req_id]] if req_id in merged else []
                for req_id in drafts.req_ids
            ]

    def finish(self, request: Any) -> None:
        super().finish(request)
        scope = wire.extra_args(request.sampling_params).get(wire.SCOPE, 0)
        with self._guard:
            shares = scope and not self._planner.has_failed
            self._searches.finish(
                request.request_id, request.output_token_ids[:] if shares else (), scope
            )

    def _start(self, request: Any) -> None:
        if request.request_id in self._searches.by_req_id:
            return
        self._track([request.request_id])
        extra = wire.extra_args(request.sampling_params)
        self._searches.start(
            request.request_id,
            request.all_token_ids[: request.num_prompt_tokens],
            extra.get(wire.PREDICTION, ()),
            extra.get(wire.SCOPE, 0),
        )


def _limits(request: Any) -> DraftLimits:
    params = request.sampling_params
    max_tokens = request.max_tokens - request.num_output_tokens - 1
    return DraftLimits(max_tokens, () if params.ignore_eos else params.all_stop_token_ids)
