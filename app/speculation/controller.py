"""Run the policy and the lookup in each of the scheduler's steps. No error in here reaches vLLM."""

import logging
import time

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput

from .cache_room import CacheRoom
from .lookup.scheduling import DeviceLookup, SchedulerLookup
from .messages import DraftOrder
from .policy import Steering, Step
from .policy.policy import Policy
from .policy.steering import PolicyFactory
from .settings import LookupSettings, SteeringSettings
from .step_stats import read_step

logger = logging.getLogger("vllm.draftgate")  # The engine core has only vLLM's log.


class StepController:
    _steering_class = Steering

    def __init__(self, scheduler: Scheduler, make_policy: PolicyFactory = Policy) -> None:
        self._scheduler, config = scheduler, scheduler.vllm_config
        k, lookup = SteeringSettings.required(config), LookupSettings.of(config)
        self.steering = self._steering_class(k.k_values, k.fixed_k, make_policy)
        self.lookup = None if lookup is None else self._make_lookup(lookup)
        self._room = CacheRoom(scheduler)

    def prepare(self) -> None:
        """Before vLLM schedules a step: set its width, and what it reserves in the KV cache."""
        if self.lookup is not None:
            self.lookup.set_width()
        self.steering.k_limit = self.steering.max_k
        try:
            self.steering.k_limit = self._room.fit(self.steering.wanted_k)
        except Exception as error:
            self._fail(error)

    def choose(self, scheduled: SchedulerOutput) -> DraftOrder:
        try:
            k = self._choose(scheduled)
        except Exception as error:
            self._fail(error)
            k = min(self.steering.num_spec_tokens, self.steering.k_limit)
        return DraftOrder(k) if self.lookup is None else self.lookup.order(k)

    def observe(self, scheduled: SchedulerOutput, output: ModelRunnerOutput) -> None:
        try:
            now = time.perf_counter()
            self._observe(self._read_step(scheduled, output), scheduled, output, now)
        except Exception as error:
            self._fail(error)

    def _make_lookup(self, settings: LookupSettings) -> SchedulerLookup:
        return DeviceLookup(self._scheduler, self.steering, settings)

    def _batch_size(self, scheduled: SchedulerOutput) -> int:
        return max(1, len(self._scheduler.running))

    def _choose(self, scheduled: SchedulerOutput) -> int:
        batch, running = self._batch_size(scheduled), self._scheduler.running
        self.steering.set_context(sum([r.num_tokens for r in running]) / max(1, len(running)))
        override = self.lookup.choose_k(scheduled) if self.lookup else None
        return self.steering.choose(batch, time.perf_counter(), override)

    def _read_step(self, scheduled: SchedulerOutput, output: ModelRunnerOutput) -> Step:
        return read_step(scheduled, output)

    def _observe(
        self, step: Step, scheduled: SchedulerOutput, output: ModelRunnerOutput, now: float
    ) -> None:
        if self.lookup and (review := self.lookup.review(step, scheduled, output)):
            self.lookup.observe_time(self.steering.observe(review.step, now, review.correction))
        else:
            self.steering.observe(step, now)

    def _fail(self, error: Exception) -> None:
        if self.steering.fail(error):
            k = self.steering.num_spec_tokens
            logger.error("Steering failed, so K stays at %d.", k, exc_info=error)
