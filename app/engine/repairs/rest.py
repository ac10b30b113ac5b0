"""At K=0, the V1 runner of vLLM 0.32 and 0.33 runs the drafter all the same. Here it rests."""

import logging
from functools import partial
from typing import Any

from vllm.v1.worker.gpu_model_runner import GPUModelRunner

from app.engine.repairs.catch_up import CatchUp
from app.engine.repairs.early_stop import draft_while_sure
from app.engine.steering import resting

logger = logging.getLogger("vllm.draftgate")


def apply() -> None:
    propose, sample = GPUModelRunner.propose_draft_token_ids, GPUModelRunner.sample_tokens
    load = GPUModelRunner.initialize_kv_cache

    def initialize_kv_cache(self: Any, *args: Any, **kwargs: Any) -> None:
        load(self, *args, **kwargs)
        self.draftgate_catch_up = CatchUp(self) if resting.catches_up(self.vllm_config) else None

    def propose_draft_token_ids(self: Any, scheduled: Any, *args: Any) -> Any:
        drafts = scheduled.num_spec_tokens_to_schedule > 0
        if (catch_up := self.draftgate_catch_up) is not None:
            attention = next(one for one in args if hasattr(one, "block_table_tensor"))
            try:
                audition = getattr(scheduled, resting.AUDITION, None)
                self.draftgate_report = catch_up.step(attention, drafts, audition)
            except Exception as error:  # Drafts from a stale cache are poor, but never wrong.
                logger.exception("The draft model could not catch up, and rests no more.")
                self.draftgate_report = resting.Report(failure=type(error).__name__)
                self.draftgate_catch_up, self.draftgate_awake = None, True
        if (stop := getattr(scheduled, resting.STOP, None)) is not None:
            tokens, tenths = draft_while_sure(
                self.drafter, stop, partial(propose, self, scheduled, *args)
            )
            self.draftgate_report = self.draftgate_report or resting.Report()
            self.draftgate_report.tenths = dict(zip(self.input_batch.req_ids, tenths, strict=True))
            return tokens
        if drafts or getattr(self, "draftgate_awake", False):
            return propose(self, scheduled, *args)
        self._draft_probs = self._draft_prob_req_ids = None
        return [[] for _ in self.input_batch.req_ids]

    def sample_tokens(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.draftgate_report = None
        output = sample(self, *args, **kwargs)
        if self.draftgate_report is not None:
            setattr(output, resting.REPORT, self.draftgate_report)
        return output

    GPUModelRunner.initialize_kv_cache = initialize_kv_cache
    GPUModelRunner.propose_draft_token_ids = propose_draft_token_ids
    GPUModelRunner.sample_tokens = sample_tokens
