"""The lookup with the V1 runner. The drafts pass through the scheduler, which searches."""

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request

from ..speculation.lookup.messages import RequestArgs
from ..speculation.lookup.planning.planner import EngineTraits
from ..speculation.lookup.scheduling import SchedulerLookup
from ..speculation.messages import DraftOrder, report_of
from ..speculation.policy import Steering
from ..speculation.settings import LookupSettings
from .draft_model.skipping import DrafterCommand, DrafterReport
from .policy.early_stop import EarlyStopPlanner
from .policy.host_planner import HostPlanner
from .policy.searches import DraftLimits, Searches
from .policy.skipping import SkippedDrafter


class HostLookup(SchedulerLookup):
    _planner: HostPlanner

    def __init__(
        self,
        scheduler: Scheduler,
        steering: Steering,
        settings: LookupSettings,
        planner: HostPlanner | None = None,
    ) -> None:
        width, engine = settings.widths[-1], EngineTraits(drafts_a_block=settings.drafts_a_block)
        planner = planner or HostPlanner(steering, width, settings.with_fixed_k, engine)
        super().__init__(scheduler, settings, planner)
        vocab_size = scheduler.vllm_config.model_config.get_vocab_size()
        self._searches = Searches(width, vocab_size, settings.shared)

    def merge(self, drafts: DraftTokenIds) -> None:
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

    def finish(self, request: Request) -> None:
        super().finish(request)
        scope = RequestArgs.of(request.sampling_params).scope
        with self._guard:
            shares = scope and not self._planner.has_failed
            self._searches.finish(
                request.request_id, request.output_token_ids[:] if shares else (), scope
            )

    def _start(self, request: Request) -> None:
        if request.request_id in self._searches.by_req_id:
            return
        self._track([request.request_id])
        args = RequestArgs.of(request.sampling_params)
        self._searches.start(
            request.request_id,
            request.all_token_ids[: request.num_prompt_tokens],
            args.prediction,
            args.scope,
        )


class EarlyStopLookup(HostLookup):
    """The draft model is asked for its max K, with a rule by which it may stop sooner."""

    _planner: EarlyStopPlanner

    def __init__(
        self,
        scheduler: Scheduler,
        steering: Steering,
        settings: LookupSettings,
        drafter: SkippedDrafter,
    ) -> None:
        can_stop = scheduler.vllm_config.parallel_config.world_size == 1
        planner = EarlyStopPlanner(
            steering, settings.widths[-1], settings.with_fixed_k, drafter, can_stop
        )
        super().__init__(scheduler, steering, settings, planner)
        self._steering = steering

    def _order(self, k: int) -> DraftOrder:
        if (rule := self._planner.stop_rule(self._req_ids)) is None:
            return DraftOrder(k)
        return DraftOrder(self._steering.k_limit, DrafterCommand(rule))

    def _read_worker_report(self, output: ModelRunnerOutput) -> None:
        report = report_of(output, DrafterReport) or DrafterReport()
        self._planner.reported_bins = report.probability_bins or {}
        if report.lookup_failure and not self._planner.has_failed:
            self._planner.fail(report.lookup_failure)


def _limits(request: Request) -> DraftLimits:
    params = request.sampling_params
    assert params is not None  # Only a pooling request has none.
    max_tokens = request.max_tokens - request.num_output_tokens - 1
    return DraftLimits(max_tokens, () if params.ignore_eos else params.all_stop_token_ids)
