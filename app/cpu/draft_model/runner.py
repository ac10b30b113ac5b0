"""At K=0, the V1 runner of vLLM 0.32 and 0.33 runs the drafter all the same. This skips it.

vLLM's CPU worker has no hook for the runner's class, so three of the runner's methods are wrapped.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu_model_runner import GPUModelRunner

from ...speculation.messages import command_of, with_report
from ..policy.early_stop import EarlyStopRule
from .backfill import DraftKvBackfill
from .early_stop import EarlyStop
from .skipping import DrafterCommand, DrafterReport, backfills

logger = logging.getLogger("vllm.draftgate")


def apply() -> None:
    load, propose = GPUModelRunner.initialize_kv_cache, GPUModelRunner.propose_draft_token_ids
    sample = GPUModelRunner.sample_tokens
    drafter: _SkippableDrafter  # A worker's process has one runner.

    def initialize_kv_cache(self: GPUModelRunner, *args: Any, **kwargs: Any) -> None:
        nonlocal drafter
        load(self, *args, **kwargs)
        drafter = _SkippableDrafter(self)

    def propose_draft_token_ids(self: GPUModelRunner, step: SchedulerOutput, *args: Any) -> Any:
        attention = next((one for one in args if hasattr(one, "block_table_tensor")), None)
        return drafter.propose(step, args[0], attention, partial(propose, self, step, *args))

    def sample_tokens(self: GPUModelRunner, *args: Any, **kwargs: Any) -> Any:
        drafter.report = None
        output = sample(self, *args, **kwargs)
        return with_report(output, drafter.report)

    GPUModelRunner.initialize_kv_cache = initialize_kv_cache
    GPUModelRunner.propose_draft_token_ids = propose_draft_token_ids
    GPUModelRunner.sample_tokens = sample_tokens


class _SkippableDrafter:
    def __init__(self, runner: GPUModelRunner) -> None:
        self._runner = runner
        self._backfill = DraftKvBackfill(runner) if backfills(runner.vllm_config) else None
        self._early_stop = EarlyStop(runner)
        self._never_skip = False
        self.report: DrafterReport | None = None

    def propose(
        self, step: SchedulerOutput, sampled: Any, attention: Any, run: Callable[[], Any]
    ) -> Any:
        """`run` is vLLM's own call of the drafter."""
        rule, shadow_req_id = command_of(step, DrafterCommand) or DrafterCommand()
        drafts = step.num_spec_tokens_to_schedule > 0
        if rule is not None:
            drafts = self._early_stop.begin(rule, sampled)
        if self._backfill is not None:
            try:
                self.report = self._backfill.step(attention, drafts, shadow_req_id)
            except Exception as error:  # Drafts from a stale cache are poor, but never wrong.
                logger.exception("The draft model's KV backfill failed, so it now always runs.")
                self.report = DrafterReport(failure=type(error).__name__)
                self._backfill, self._never_skip = None, True
        if rule is not None:
            return self._draft_until(rule, run if drafts else None)
        if drafts or self._never_skip:
            return run()
        self._runner._draft_probs = self._runner._draft_prob_req_ids = None
        return [[] for _ in self._runner.input_batch.req_ids]

    def _draft_until(self, rule: EarlyStopRule, run: Callable[[], Any] | None) -> Any:
        req_ids = self._runner.input_batch.req_ids
        nothing: list[list[int]] = [[] for _ in req_ids]
        tokens, bins = self._early_stop.draft(rule, run) if run else (nothing, nothing)
        self.report = self.report or DrafterReport()
        self.report.probability_bins = dict(zip(req_ids, bins, strict=True))
        self.report.lookup_failure = self._early_stop.failure
        return tokens
