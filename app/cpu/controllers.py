"""What the scheduler adds on a CPU. A default GPU deployment runs none of this.

It drops the drafts of low-acceptance requests. A draft model is also skipped at K=0, and with the
lookup it ends its drafts early. `control.cpu` has the decisions.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..speculation.controller import StepController
from ..speculation.lookup.scheduling import HostLookup, SchedulerLookup
from ..speculation.messages import LookupSettings
from ..speculation.policy import Steering, Step
from ..speculation.policy.policy import Policy
from ..speculation.policy.steering import PolicyFactory
from . import messages as skip_drafter
from .policy.early_stop import EarlyStopPlanner
from .policy.low_acceptance import LowAcceptanceFilter
from .policy.skipping import SkippingPolicy, SkippingStep

# Following each request's acceptance takes time in every step, so a larger batch goes without.
_MAX_FILTERED_BATCH = 64


def controller_class(config: Any) -> type[StepController] | None:
    if skip_drafter.backfills(config):
        return SkippingController
    return FilteringController if _can_drop_drafts(config) else None


def _can_drop_drafts(config: Any) -> bool:
    """Also true on a GPU, with neither full CUDA graphs nor asynchronous scheduling.

    Drafts of several lengths fit no full graph, and asynchronous scheduling lays out the next step
    before this step's result is known.
    """
    graphs = config.compilation_config.cudagraph_mode.has_full_cudagraphs()
    return not (graphs or config.scheduler_config.async_scheduling)


class FilteringController(StepController):
    """Drops the model's drafts for low-acceptance requests."""

    def __init__(
        self,
        scheduler: Any,
        choices: Sequence[int],
        fixed: int,
        make_policy: PolicyFactory = Policy,
    ) -> None:
        super().__init__(scheduler, choices, fixed, make_policy)
        self._can_drop = _can_drop_drafts(scheduler.vllm_config)
        self._filter = LowAcceptanceFilter(self.steering)
        self._dropped: set[str] = set()
        self._num_draft_tokens = 0

    def choose(self, scheduled: Any) -> int:
        self._num_draft_tokens = super().choose(scheduled)
        return self._num_draft_tokens

    def observe(self, scheduled: Any, output: Any) -> None:
        self._dropped = set()
        super().observe(scheduled, output)

    def edit_drafts(self, drafts: Any) -> None:
        if self._dropped:
            drafts.draft_token_ids = [
                [] if req_id in self._dropped else draft
                for req_id, draft in zip(drafts.req_ids, drafts.draft_token_ids, strict=False)
            ]
        super().edit_drafts(drafts)

    def _observe(self, step: Step, scheduled: Any, output: Any, now: float) -> None:
        super()._observe(step, scheduled, output, now)
        batch = step.num_decode_reqs
        if self._can_drop and self._num_draft_tokens and 1 < batch <= _MAX_FILTERED_BATCH:
            drafts = scheduled.scheduled_spec_decode_tokens
            sampled = zip(output.req_ids, output.sampled_token_ids or (), strict=False)
            self._dropped = self._filter.update(
                {req_id: len(ids) > 1 if req_id in drafts else None for req_id, ids in sampled}
            )


class SkippingController(FilteringController):
    """For a draft model that `patches.worker.skip_drafter_v1` skips at K=0."""

    def __init__(self, scheduler: Any, choices: Sequence[int], fixed: int) -> None:
        self._drafter = DraftCacheEstimate(scheduler)
        super().__init__(scheduler, choices, fixed, partial(SkippingPolicy, self._drafter))

    def _make_lookup(self, settings: LookupSettings) -> SchedulerLookup:
        return EarlyStopLookup(self._scheduler, self.steering, settings, self._drafter)

    def _batch_size(self, scheduled: Any) -> int:
        scheduler, batch = self._scheduler, super()._batch_size(scheduled)
        # A burst is admitted over several full steps. Count the waiting requests too, or the
        # drafter would prefill the first prompts only to be skipped once all are running.
        if scheduled.total_num_scheduled_tokens > 0.9 * scheduler.max_num_scheduled_tokens:
            num_reqs = sum(scheduler.get_request_counts())
            batch = max(batch, min(num_reqs, scheduler.scheduler_config.max_num_seqs))
        self._drafter.batch = batch
        return batch

    def _choose(self, scheduled: Any) -> int:
        self._drafter.shadow_req_id = None
        k = super()._choose(scheduled)
        self._drafter.set_skipped(k == 0)
        if (req_id := self._drafter.shadow_req_id) is not None:
            setattr(scheduled, skip_drafter.SHADOW_REQ_ID, req_id)
        return k

    def _read_step(self, scheduled: Any, output: Any) -> Step:
        step, report = super()._read_step(scheduled, output), _report(output)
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

    def _observe(self, step: Step, scheduled: Any, output: Any, now: float) -> None:
        if failure := _report(output).failure:
            if self.lookup is not None:  # The step's tokens still count, by source and in `usage`.
                self.lookup.review(step, scheduled, output)
            raise RuntimeError(f"The draft model's KV cache could not be backfilled: {failure}")
        super()._observe(step, scheduled, output, now)


class DraftCacheEstimate:
    """A `SkippedDrafter`. What the worker's cache lacks is an estimate, used only for costs."""

    def __init__(self, scheduler: Any) -> None:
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
        return max(skip_drafter.MAX_SHADOW_TOKENS, self._uncached(request))

    def request_shadow_draft(self) -> None:
        if (request := self._shadow_request()) is not None:
            self.shadow_req_id = request.request_id

    def _shadow_request(self) -> Any:
        """The newest request with enough output."""
        running, enough = reversed(self._scheduler.running), skip_drafter.MIN_SHADOW_TOKENS
        return next((r for r in running if r.num_output_tokens >= enough), None)

    def _uncached(self, request: Any) -> int:
        cached = (self._cached or {}).get(request.request_id, 0)
        return max(0, int(request.num_computed_tokens) - cached)


class EarlyStopLookup(HostLookup):
    _planner: EarlyStopPlanner

    def __init__(
        self,
        scheduler: Any,
        steering: Steering,
        settings: LookupSettings,
        drafter: DraftCacheEstimate,
    ) -> None:
        can_stop = scheduler.vllm_config.parallel_config.world_size == 1
        planner = EarlyStopPlanner(
            steering, settings.widths[-1], settings.with_fixed_k, drafter, can_stop
        )
        super().__init__(scheduler, steering, settings, planner)

    def _command_worker(self, scheduled: Any, depth: int) -> int:
        if (rule := self._planner.stop_rule(self._req_ids)) is None:
            return depth
        setattr(scheduled, skip_drafter.STOP_RULE, rule)
        return self._settings.depth

    def _read_worker_report(self, output: Any) -> None:
        report = _report(output)
        self._planner.reported_bins = report.probability_bins or {}
        if report.lookup_failure and not self._planner.has_failed:
            self._planner.fail(report.lookup_failure)


def _report(output: Any) -> skip_drafter.DrafterReport:
    return getattr(output, skip_drafter.REPORT, None) or skip_drafter.DrafterReport()
