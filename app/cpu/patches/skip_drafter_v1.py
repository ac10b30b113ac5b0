"""At K=0, the V1 runner of vLLM 0.32 and 0.33 runs the drafter all the same. This skips it."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.v1.worker.gpu_model_runner import GPUModelRunner

from .. import messages as skip_drafter
from ..draft_model.backfill import DraftKvBackfill
from ..draft_model.early_stop import EarlyStop
from ..policy.early_stop import EarlyStopRule

logger = logging.getLogger("vllm.draftgate")


def apply() -> None:
    propose, sample = GPUModelRunner.propose_draft_token_ids, GPUModelRunner.sample_tokens
    load = GPUModelRunner.initialize_kv_cache

    def initialize_kv_cache(self: Any, *args: Any, **kwargs: Any) -> None:
        load(self, *args, **kwargs)
        self.draftgate_backfill = (
            DraftKvBackfill(self) if skip_drafter.backfills(self.vllm_config) else None
        )
        self.draftgate_early_stop = EarlyStop(self)

    def propose_draft_token_ids(self: Any, scheduled: Any, *args: Any) -> Any:
        drafts = scheduled.num_spec_tokens_to_schedule > 0
        if (rule := getattr(scheduled, skip_drafter.STOP_RULE, None)) is not None:
            drafts = self.draftgate_early_stop.begin(rule, args[0])
        if (backfill := self.draftgate_backfill) is not None:
            attention = next(one for one in args if hasattr(one, "block_table_tensor"))
            try:
                shadow_req_id = getattr(scheduled, skip_drafter.SHADOW_REQ_ID, None)
                self.draftgate_report = backfill.step(attention, drafts, shadow_req_id)
            except Exception as error:  # Drafts from a stale cache are poor, but never wrong.
                logger.exception(
                    "The draft model's KV backfill failed, so it is no longer skipped."
                )
                self.draftgate_report = skip_drafter.DrafterReport(failure=type(error).__name__)
                self.draftgate_backfill, self.draftgate_never_skip = None, True
        run = partial(propose, self, scheduled, *args)
        if rule is not None:
            return _draft_until(rule, self, run if drafts else None)
        if drafts or getattr(self, "draftgate_never_skip", False):
            return run()
        self._draft_probs = self._draft_prob_req_ids = None
        return [[] for _ in self.input_batch.req_ids]

    def sample_tokens(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.draftgate_report = None
        output = sample(self, *args, **kwargs)
        if self.draftgate_report is not None:
            setattr(output, skip_drafter.REPORT, self.draftgate_report)
        return output

    GPUModelRunner.initialize_kv_cache = initialize_kv_cache
    GPUModelRunner.propose_draft_token_ids = propose_draft_token_ids
    GPUModelRunner.sample_tokens = sample_tokens


def _draft_until(rule: EarlyStopRule, runner: Any, run: Callable[[], Any] | None) -> Any:
    req_ids, early_stop = runner.input_batch.req_ids, runner.draftgate_early_stop
    nothing: list[list[int]] = [[] for _ in req_ids]
    tokens, bins = early_stop.draft(rule, run) if run else (nothing, nothing)
    report = runner.draftgate_report = runner.draftgate_report or skip_drafter.DrafterReport()
    report.probability_bins = dict(zip(req_ids, bins, strict=True))
    report.lookup_failure = early_stop.failure
    return tokens
