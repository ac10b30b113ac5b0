"""Run `control` in each of the scheduler's steps. No error in here reaches vLLM."""

import logging
import time
from collections.abc import Sequence
from typing import Any

from ..patching.compat import drafts_late, uses_v1_runner
from .lookup.scheduling import DeviceLookup, HostLookup, SchedulerLookup
from .messages import LookupSettings
from .policy import Steering, Step
from .policy.policy import Policy
from .policy.steering import PolicyFactory
from .step_stats import read_step

logger = logging.getLogger("vllm.draftgate")  # The engine core has only vLLM's log.


class StepController:
    def __init__(
        self,
        scheduler: Any,
        choices: Sequence[int],
        fixed: int,
        make_policy: PolicyFactory = Policy,
    ) -> None:
        self._scheduler, config = scheduler, scheduler.vllm_config
        self.steering = Steering(choices, fixed, drafts_late(config), make_policy)
        settings = LookupSettings.of(config)
        self.lookup = None if settings is None else self._make_lookup(settings)

    def choose(self, scheduled: Any) -> int:
        """Returns how many draft tokens to ask the worker for in this step."""
        try:
            k = self._choose(scheduled)
        except Exception as error:
            self._fail(error)
            k = self.steering.num_spec_tokens
        return k if self.lookup is None else self.lookup.command_worker(scheduled, k)

    def observe(self, scheduled: Any, output: Any) -> None:
        try:
            now = time.perf_counter()
            self._observe(self._read_step(scheduled, output), scheduled, output, now)
        except Exception as error:
            self._fail(error)

    def edit_drafts(self, drafts: Any) -> None:
        """Change vLLM's `DraftTokenIds` in place. Asynchronous scheduling never calls this."""
        if self.lookup is not None:
            self.lookup.merge(drafts)

    def _make_lookup(self, settings: LookupSettings) -> SchedulerLookup:
        kind = HostLookup if uses_v1_runner(self._scheduler.vllm_config) else DeviceLookup
        return kind(self._scheduler, self.steering, settings)

    def _batch_size(self, scheduled: Any) -> int:
        return max(1, len(self._scheduler.running))

    def _choose(self, scheduled: Any) -> int:
        batch = self._batch_size(scheduled)
        depth = self.lookup.depth(scheduled) if self.lookup else None
        return self.steering.choose(batch, time.perf_counter(), depth)

    def _read_step(self, scheduled: Any, output: Any) -> Step:
        return read_step(scheduled, output)

    def _observe(self, step: Step, scheduled: Any, output: Any, now: float) -> None:
        if self.lookup and (review := self.lookup.review(step, scheduled, output)):
            self.lookup.observe_time(self.steering.observe(review.step, now, review.correction))
        else:
            self.steering.observe(step, now)

    def _fail(self, error: Exception) -> None:
        if self.steering.fail(error):
            k = self.steering.num_spec_tokens
            logger.error("Steering failed, so K stays at %d.", k, exc_info=error)
