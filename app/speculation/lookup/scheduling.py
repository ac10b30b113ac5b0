"""The lookup's part in each step of the scheduler. An error in here only turns the lookup off.

The worker searches, on the device. The scheduler only chooses the drafter's K and the width.
"""

import logging
from collections.abc import Iterable, Mapping

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from ...engine_counters import LookupCounters
from ..messages import DraftOrder, report_of
from ..policy import Steering, Step
from ..settings import LookupSettings
from ..step_stats import discount_padding, read_verified_drafts
from .messages import LookupCommand, LookupReport, RequestArgs
from .planning.device_planner import DevicePlanner
from .planning.planner import EngineTraits, LookupPlanner, StepReview
from .prediction_counts import attach_counts, attach_looked_up

logger = logging.getLogger("vllm.draftgate")


class _Guard:
    """An exception inside `with` turns the lookup off. `contextmanager` would take longer."""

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
    """What the scheduler does wherever the search runs."""

    def __init__(
        self, scheduler: Scheduler, settings: LookupSettings, planner: LookupPlanner
    ) -> None:
        self._scheduler, self._settings, self._planner = scheduler, settings, planner
        self._guard = _Guard(planner)
        self._predicted: dict[str, tuple[int, int]] = {}
        # The lookup's accepted tokens, of each running request and of each that has just ended.
        self._looked_up: dict[str, int] = {}
        self._of_ended: dict[str, int] = {}
        # The requests that the step being scheduled drafts for.
        self._req_ids: list[str] = []

    def report(self) -> LookupCounters:
        return self._planner.report()

    def set_width(self) -> None:
        """Called before a step is scheduled."""

    def choose_k(self, scheduled: SchedulerOutput) -> int | None:
        """The drafter's K for this step, or None to leave it to the policy."""
        with self._guard:
            for new in scheduled.scheduled_new_reqs:
                if RequestArgs.of(new.sampling_params).is_hinted:
                    self._planner.hinted.add(new.req_id)
            if self._planner.active:
                self._req_ids = self._drafted_for(scheduled)
                return self._planner.plan_k(self._req_ids)
        return None

    def order(self, k: int) -> DraftOrder:
        """What the worker is to draft, in a step in which the drafter proposes `k` tokens."""
        with self._guard:
            if not self._planner.has_failed:
                self._planner.scheduled(k)
                return self._order(k)
        return DraftOrder(k)

    def review(
        self, step: Step, scheduled: SchedulerOutput, output: ModelRunnerOutput
    ) -> StepReview | None:
        with self._guard:
            self._read_worker_report(output)
            if not self._planner.has_failed:
                review = self._planner.review(step, read_verified_drafts(scheduled, output))
                self._predicted = review.grades.predicted
                self._count_looked_up(review.grades.looked_up)
                return review
        self._planner.tracker.counts.add("model", sum(step.verified), sum(step.accepted))
        return None

    def observe_time(self, seconds: float) -> None:
        with self._guard:
            self._planner.observe_time(seconds)

    def attach_counts(self, outputs: Iterable[EngineCoreOutputs]) -> None:
        for of_one_client in outputs:
            if self._predicted:
                attach_counts(of_one_client, self._predicted)
            if self._of_ended:
                attach_looked_up(of_one_client, self._of_ended)
        self._predicted, self._of_ended = {}, {}

    def finish(self, request: Request) -> None:
        self._planner.remove(request.request_id)
        if count := self._looked_up.pop(request.request_id, 0):
            self._of_ended[request.request_id] = count

    def _count_looked_up(self, of_step: Mapping[str, int]) -> None:
        """With async scheduling, a step may still have a request that has ended."""
        totals, requests = self._looked_up, self._scheduler.requests
        for req_id, count in of_step.items():
            if req_id in totals:
                totals[req_id] += count
            elif req_id in requests and not requests[req_id].is_finished():
                totals[req_id] = count

    def _order(self, k: int) -> DraftOrder:
        return DraftOrder(k)

    def _read_worker_report(self, output: ModelRunnerOutput) -> None:
        """Called before a step is graded."""

    def _drafted_for(self, scheduled: SchedulerOutput) -> list[str]:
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
            args = RequestArgs.of(self._scheduler.requests[req_id].sampling_params)
            self._planner.tracker.add(req_id, bool(args.prediction) and not args.is_hinted)


class DeviceLookup(SchedulerLookup):
    _planner: DevicePlanner

    def __init__(self, scheduler: Scheduler, steering: Steering, settings: LookupSettings) -> None:
        engine = EngineTraits(
            staleness=2 if scheduler.scheduler_config.async_scheduling else 1,
            drafts_a_block=settings.drafts_a_block,
            graph_tokens=settings.graph_tokens,
            max_tokens=scheduler.max_num_scheduled_tokens,
        )
        planner = DevicePlanner(
            steering, settings.widths, settings.with_fixed_k, engine, scheduler.requests
        )
        super().__init__(scheduler, settings, planner)
        self._k = 0

    def set_width(self) -> None:
        """The worker always proposes the max width. Trim it now that a later result is known."""
        width = self._k
        wide = [r for r in self._scheduler.running if len(r.spec_token_ids) > self._k]
        with self._guard:
            if wide and self._planner.active:
                width = self._planner.width(len(wide))
        # vLLM gives all requests the same list of placeholders, which must not be changed in place.
        whole: list[int] | None = None
        trimmed: list[int] = []
        for request in wide:
            if request.spec_token_ids is not whole:
                whole, trimmed = request.spec_token_ids, request.spec_token_ids[:width]
            request.spec_token_ids = trimmed

    def review(
        self, step: Step, scheduled: SchedulerOutput, output: ModelRunnerOutput
    ) -> StepReview | None:
        review = super().review(step, scheduled, output)
        with self._guard:
            discount_padding(scheduled, output, review.grades.padding if review else {})
        return review

    def order(self, k: int) -> DraftOrder:
        self._k = k
        return super().order(k)

    def _order(self, k: int) -> DraftOrder:
        if not self._planner.active:
            return DraftOrder(k)
        override_lengths = tuple(self._planner.tracker.acceptance.override_lengths)
        return DraftOrder(self._settings.widths[-1], LookupCommand(k, override_lengths))

    def _read_worker_report(self, output: ModelRunnerOutput) -> None:
        if (report := report_of(output, LookupReport)) is None or self._planner.has_failed:
            return
        if report.failure:
            self._planner.fail(report.failure)
            return
        self._planner.records.add(report.req_ids, report.rows())
