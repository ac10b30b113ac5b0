"""vLLM's two schedulers, with K set anew in each step. This module runs in the engine core."""

import logging
import time
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore

from ...control import Steering
from ...control.lookup.rates import FIRST_OVERRULES
from ..compat import drafts_late, uses_v1_runner
from ..messages import skip_drafter
from ..messages.wire import ORDER, LookupSettings, Order
from .lookup import Lookup, lookup_for
from .step_stats import Running, read_outcomes, read_step

logger = logging.getLogger("vllm.draftgate")  # The engine core has only vLLM's log.

# Following each request takes time in every step, so it is left out in a larger batch.
_MAX_FOLLOWED = 64


class SteeredScheduler(Scheduler):  # type: ignore[misc]
    """Until the first `steer`, the warm-up sets the width, and no step is observed."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self.vllm_config
        self.steering: Steering | None = None
        self._running = Running(self, skip_drafter.backfills(config))
        self._lookup: Lookup | None = None
        settings = LookupSettings.of(config)
        self._depth: int = settings.depth if settings else self.num_spec_tokens
        self._tokens = self._depth
        self._warm_up_width: int | None = None
        self._verified_widths: set[int] = set()
        # Drafts of several lengths would cost a step its graph, and under asynchronous scheduling
        # the next step is laid out before this one's outcome is known.
        graphs = config.compilation_config.cudagraph_mode.has_full_cudagraphs()
        self._drops_drafts = not (graphs or config.scheduler_config.async_scheduling)
        self._laggards: set[str] = set()
        # It asserts that K is the ceiling, so its drafts are cut afterwards.
        self._drafts_in_full = config.speculative_config.method == "suffix" and uses_v1_runner(
            config
        )

    def warm_up(self, width: int) -> list[int]:
        """Verify drafts of this width from now on. Gives the widths since the last call."""
        self._tokens = self._warm_up_width = width
        verified, self._verified_widths = self._verified_widths, set()
        return sorted(verified)

    def steer(self, order: dict[str, Any]) -> dict[str, Any]:
        """Take an order from `engine.frontend.scheduler_rpc`."""
        if self.steering is None:
            self._warm_up_width = None
            self.steering = Steering(
                order["choices"],
                order["fixed"],
                self._running.backfills,
                drafts_late(self.vllm_config),
            )
            self._lookup = lookup_for(self, self.steering)
        if "pin" in order:
            self.steering.pin(order["pin"])
        answer = self.steering.report() if order.get("report") else self.steering.counters()
        return answer | {"lookup": self._lookup.report()} if self._lookup else answer

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if self._lookup is not None:
            self._lookup.narrow()
        return super().schedule(*args, **kwargs)

    def _update_after_schedule(self, scheduler_output: Any) -> None:
        if self.steering is not None and scheduler_output.num_scheduled_tokens:
            try:
                self._choose(self.steering, scheduler_output)
            except Exception as error:
                self._fail(self.steering, error)
                self._tokens = self.steering.tokens
            if self._lookup is not None:
                self._tokens = self._lookup.order(scheduler_output, self._tokens)
        asked = self._tokens
        if self._warm_up_width is not None:
            asked = self._order_warm_up(scheduler_output, self._warm_up_width)
        if self._drafts_in_full:
            asked = self.num_spec_tokens
        scheduler_output.num_spec_tokens_to_schedule = asked
        super()._update_after_schedule(scheduler_output)

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        if self.steering is not None and scheduler_output.num_scheduled_tokens:
            try:
                self._observe(self.steering, scheduler_output, model_runner_output)
            except Exception as error:
                self._fail(self.steering, error)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if self._lookup is not None:
            self._lookup.count_predictions(outputs)
        return outputs

    def update_draft_token_ids(self, draft_token_ids: Any) -> None:
        """Cut drafts to K. Suffix's are longer, and so are V1's zeros past a drafter's context."""
        names, drafts = draft_token_ids.req_ids, draft_token_ids.draft_token_ids
        if self._warm_up_width is not None and uses_v1_runner(self.vllm_config):
            # Padded, because n-gram may find nothing and the lookup has not started.
            drafts = [[*draft, *[0] * self._tokens] for draft in drafts]
        if self._laggards or max(map(len, drafts), default=0) > self._tokens:
            draft_token_ids.draft_token_ids = [
                [] if name in self._laggards else draft[: self._tokens]
                for name, draft in zip(names, drafts, strict=False)
            ]
        if self._lookup is not None:  # Before vLLM, which checks them against the grammar.
            self._lookup.merge(draft_token_ids)
        super().update_draft_token_ids(draft_token_ids)

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        if self._lookup is not None:
            self._lookup.finish(request)
        return super()._free_request(request, *args, **kwargs)

    def _order_warm_up(self, scheduled: Any, width: int) -> int:
        """Gives the tokens to ask the worker for."""
        drafts = scheduled.scheduled_spec_decode_tokens
        for name, tokens in scheduled.num_scheduled_tokens.items():
            if tokens == 1 or name in drafts:
                self._verified_widths.add(tokens - 1)
        if uses_v1_runner(self.vllm_config):
            return min(width, self._depth)
        if width and LookupSettings.of(self.vllm_config):
            setattr(scheduled, ORDER, Order(min(width, self._depth), FIRST_OVERRULES))
        return width

    def _choose(self, steering: Steering, scheduled: Any) -> None:
        self._running.update(scheduled)
        depth = self._lookup.depth(self._running, scheduled) if self._lookup else None
        self._tokens, audition = steering.choose(self._running, time.perf_counter(), depth)
        self._running.drafting(self._tokens > 0)
        if audition:
            setattr(scheduled, skip_drafter.AUDITION, self._running.audition())

    def _observe(self, steering: Steering, scheduled: Any, output: Any) -> None:
        self._laggards = set()
        now, step = time.perf_counter(), read_step(scheduled, output)
        report = getattr(output, skip_drafter.REPORT, None) or skip_drafter.Report()
        step.drafter_tokens, step.guesses = report.read_tokens, report.guesses
        if self._running.backfills and scheduled.num_spec_tokens_to_schedule:
            step.drafter_tokens += step.prompt_tokens
        review = self._lookup and self._lookup.review(step, scheduled, output, report)
        if report.failure:
            raise RuntimeError(f"The draft model could not catch up: {report.failure}")
        if self._lookup and review:
            self._lookup.timed(steering.observe(review.step, now, review.departure))
        else:
            steering.observe(step, now)
        if self._drops_drafts and self._tokens and 1 < step.requests <= _MAX_FOLLOWED:
            self._laggards = steering.laggards(read_outcomes(scheduled, output))

    def _fail(self, steering: Steering, error: Exception) -> None:
        if steering.fail(error):
            logger.error("Steering failed, so K stays at %d.", steering.tokens, exc_info=error)


class SteeredAsyncScheduler(SteeredScheduler, AsyncScheduler):  # type: ignore[misc]
    """K is set before `AsyncScheduler` makes the placeholders for the next drafts."""


def _steer(core: Any, order: dict[str, Any]) -> dict[str, Any]:
    answer: dict[str, Any] = core.scheduler.steer(order)
    return answer


def _warm_up(core: Any, width: int) -> list[int]:
    verified: list[int] = core.scheduler.warm_up(width)
    return verified


# The front end can call any method of the engine core by name. It runs between two steps.
EngineCore.draftgate_steer = _steer
EngineCore.draftgate_warm_up = _warm_up
