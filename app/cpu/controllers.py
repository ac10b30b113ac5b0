"""What the controller adds on a CPU or with the V1 runner. `cpu.policy` has the decisions."""

from functools import partial

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request

from ..patching.compat import uses_v1_runner
from ..speculation.controller import StepController
from ..speculation.lookup.scheduling import SchedulerLookup
from ..speculation.messages import DraftOrder, report_of
from ..speculation.policy import Step
from ..speculation.policy.policy import Policy
from ..speculation.policy.steering import PolicyFactory
from ..speculation.settings import LookupSettings
from .draft_model.skipping import (
    MAX_SHADOW_TOKENS,
    MIN_SHADOW_TOKENS,
    DrafterCommand,
    DrafterReport,
)
from .lookup import EarlyStopLookup, HostLookup
from .policy.drafter_prefill import SkippingStep
from .policy.low_acceptance import LowAcceptanceFilter
from .policy.skipping import SkippingPolicy
from .policy.steering import CpuSteering

# Following each request's acceptance takes time in every step, so a larger batch goes without.
_MAX_FILTERED_BATCH = 64


class FilteringController(StepController):
    """Drops the drafts of requests whose acceptance is too low to pay for verifying them."""

    _steering_class = CpuSteering

    def __init__(self, scheduler: Scheduler, make_policy: PolicyFactory = Policy) -> None:
        super().__init__(scheduler, make_policy)
        # Drafts of several lengths fit no full CUDA graph, and async scheduling lays out the next
        # step before this step's result is known.
        graphs = scheduler.vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs()
        self._can_drop = not (graphs or scheduler.scheduler_config.async_scheduling)
        self._filter = LowAcceptanceFilter(self.steering)
        self._dropped: set[str] = set()
        self._num_draft_tokens = 0

    def choose(self, scheduled: SchedulerOutput) -> DraftOrder:
        order = super().choose(scheduled)
        self._num_draft_tokens = order.num_tokens
        return order

    def observe(self, scheduled: SchedulerOutput, output: ModelRunnerOutput) -> None:
        self._dropped = set()
        super().observe(scheduled, output)

    def edit_drafts(self, drafts: DraftTokenIds) -> None:
        if self._dropped:
            drafts.draft_token_ids = [
                [] if req_id in self._dropped else draft
                for req_id, draft in zip(drafts.req_ids, drafts.draft_token_ids, strict=False)
            ]
        if isinstance(self.lookup, HostLookup):
            self.lookup.merge(drafts)

    def _make_lookup(self, settings: LookupSettings) -> SchedulerLookup:
        if uses_v1_runner(self._scheduler.vllm_config):
            return HostLookup(self._scheduler, self.steering, settings)
        return super()._make_lookup(settings)

    def _observe(
        self, step: Step, scheduled: SchedulerOutput, output: ModelRunnerOutput, now: float
    ) -> None:
        super()._observe(step, scheduled, output, now)
        batch = step.num_decode_reqs
        if self._can_drop and self._num_draft_tokens and 1 < batch <= _MAX_FILTERED_BATCH:
            drafts = scheduled.scheduled_spec_decode_tokens
            sampled = zip(output.req_ids, output.sampled_token_ids or (), strict=False)
            self._dropped = self._filter.update(
                {req_id: len(ids) > 1 if req_id in drafts else None for req_id, ids in sampled}
            )


class SkippingController(FilteringController):
    """For a draft model that is skipped at K=0, and whose KV cache is backfilled later."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._drafter = DraftCacheEstimate(scheduler)
        super().__init__(scheduler, partial(SkippingPolicy, self._drafter))

    def choose(self, scheduled: SchedulerOutput) -> DraftOrder:
        self._drafter.shadow_req_id = None
        order = super().choose(scheduled)
        if (req_id := self._drafter.shadow_req_id) is None:
            return order
        command = order.command if isinstance(order.command, DrafterCommand) else DrafterCommand()
        return order._replace(command=command._replace(shadow_req_id=req_id))

    def _make_lookup(self, settings: LookupSettings) -> SchedulerLookup:
        return EarlyStopLookup(self._scheduler, self.steering, settings, self._drafter)

    def _batch_size(self, scheduled: SchedulerOutput) -> int:
        scheduler, batch = self._scheduler, super()._batch_size(scheduled)
        # A burst is admitted over several full steps. Count the waiting requests too, or the
        # drafter would prefill the first prompts only to be skipped once all are running.
        if scheduled.total_num_scheduled_tokens > 0.9 * scheduler.max_num_scheduled_tokens:
            num_reqs = sum(scheduler.get_request_counts())
            batch = max(batch, min(num_reqs, scheduler.scheduler_config.max_num_seqs))
        self._drafter.batch = batch
        return batch

    def _choose(self, scheduled: SchedulerOutput) -> int:
        k = super()._choose(scheduled)
        self._drafter.set_skipped(k == 0)
        return k

    def _read_step(self, scheduled: SchedulerOutput, output: ModelRunnerOutput) -> Step:
        step = super()._read_step(scheduled, output)
        report = report_of(output, DrafterReport) or DrafterReport()
        prefilled = step.prompt_tokens if scheduled.num_spec_tokens_to_schedule else 0
        return SkippingStep(
            step.num_decode_reqs,
            step.verified,
            step.accepted,
            step.prompt_tokens,
            drafter_tokens=report.backfilled_tokens + prefilled,
            has_finished_reqs=bool(scheduled.finished_req_ids),
            shadow_hits=report.shadow_hits,
        )

    def _observe(
        self, step: Step, scheduled: SchedulerOutput, output: ModelRunnerOutput, now: float
    ) -> None:
        if (report := report_of(output, DrafterReport)) and (failure := report.failure):
            if self.lookup is not None:  # The step's tokens still count, by source and in `usage`.
                self.lookup.review(step, scheduled, output)
            raise RuntimeError(f"The draft model's KV cache could not be backfilled: {failure}")
        super()._observe(step, scheduled, output, now)


class DraftCacheEstimate:
    """The scheduler's estimate of what the skipped drafter's KV cache lacks, for pricing a step."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.batch = 1
        self.shadow_req_id: str | None = None
        # While the drafter is skipped: by request, the tokens that its KV cache has.
        self._cached: dict[str, int] | None = None

    def set_skipped(self, skipped: bool) -> None:
        if not skipped:
            self._cached = None
        elif self._cached is None:
            self._cached = {r.request_id: r.num_computed_tokens for r in self._scheduler.running}

    def backfill_tokens(self) -> int:
        return 0 if self._cached is None else sum(map(self._uncached, self._scheduler.running))

    def mean_remaining_tokens(self) -> float:
        running = self._scheduler.running
        return float(sum(r.max_tokens - r.num_output_tokens for r in running) / self.batch)

    def shadow_draft_tokens(self) -> int | None:
        if (request := self._shadow_request()) is None:
            return None
        return max(MAX_SHADOW_TOKENS, self._uncached(request))

    def request_shadow_draft(self) -> None:
        if (request := self._shadow_request()) is not None:
            self.shadow_req_id = request.request_id

    def _shadow_request(self) -> Request | None:
        """The newest request with enough output."""
        running, enough = reversed(self._scheduler.running), MIN_SHADOW_TOKENS
        return next((r for r in running if r.num_output_tokens >= enough), None)

    def _uncached(self, request: Request) -> int:
        cached = (self._cached or {}).get(request.request_id, 0)
        return max(0, int(request.num_computed_tokens) - cached)
