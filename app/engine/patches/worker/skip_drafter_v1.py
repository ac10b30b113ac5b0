"""At K=0, the V1 runner of vLLM 0.32 and 0.33 runs the drafter all the same. Here it rests."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.v1.worker.gpu_model_runner import GPUModelRunner

from ....control.lookup.planner import Stop
from ...messages import skip_drafter
from ...worker.draft_kv_backfill import DraftKvBackfill
from ...worker.early_stop import EarlyStop

logger = logging.getLogger("vllm.draftgate")


def apply() -> None:
    propose, sample = GPUModelRunner.propose_draft_token_ids, GPUModelRunner.sample_tokens
    load = GPUModelRunner.initialize_kv_cache

    def initialize_kv_cache(self: Any, *args: Any, **kwargs: Any) -> None:
        load(self, *args, **kwargs)
        self.draftgate_catch_up = (
            DraftKvBackfill(self) if skip_drafter.backfills(self.vllm_config) else None
        )
        self.draftgate_early_stop = EarlyStop(self)

    def propose_draft_token_ids(self: Any, scheduled: Any, *args: Any) -> Any:
        drafts = scheduled.num_spec_tokens_to_schedule > 0
        if (stop := getattr(scheduled, skip_drafter.STOP, None)) is not None:
            drafts = self.draftgate_early_stop.begin(stop, args[0])
        if (catch_up := self.draftgate_catch_up) is not None:
            attention = next(one for one in args if hasattr(one, "block_table_tensor"))
            try:
                audition = getattr(scheduled, skip_drafter.AUDITION, None)
                self.draftgate_report = catch_up.step(attention, drafts, audition)
            except Exception as error:  # Drafts from a stale cache are poor, but never wrong.
                logger.exception("The draft model could not catch up, and rests no more.")
                self.draftgate_report = skip_drafter.Report(failure=type(error).__name__)
                self.draftgate_catch_up, self.draftgate_awake = None, True
        run = partial(propose, self, scheduled, *args)
        if stop is not None:
            return _draft_until(stop, self, run if drafts else None)
        if drafts or getattr(self, "draftgate_awake", False):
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


def _draft_until(stop: Stop, runner: Any, run: Callable[[], Any] | None) -> Any:
    names, early_stop = runner.input_batch.req_ids, runner.draftgate_early_stop
    nothing: list[list[int]] = [[] for _ in names]
    tokens, tenths = early_stop.draft(stop, run) if run else (nothing, nothing)
    report = runner.draftgate_report = runner.draftgate_report or skip_drafter.Report()
    report.tenths, report.lookup_failure = dict(zip(names, tenths, strict=True)), early_stop.failure
    return tokens
