"""Measure the share of a step at K=0 that the drafter takes, since vLLM runs it even then.

The speed-up estimate compares with steps at K=0, and takes this share out of them.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import torch
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.worker_base import WorkerBase

from ..lookup.messages import LookupCommand
from ..messages import command_of

_MIN_STEPS, _KEPT_STEPS = 3, 15


class _HostEvent:
    """A CPU has done its work when a call returns, so its clock stands in for a device's event."""

    def record(self) -> None:
        self._at = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, later: "_HostEvent") -> float:
        return later._at - self._at


class TimingWorker(WorkerBase):  # type: ignore[misc]
    # The events at a step's start, and before and after the drafter. The steps that only decode
    # are first, and those with prefill second. This is None until the warm-up is over.
    _timed_steps: tuple[deque[list[Any]], deque[list[Any]]] | None = None
    _step_events: list[Any] | None = None

    def draftgate_drafter_share(self) -> float | None:
        """None until enough steps have been timed. It never waits for the device."""
        if self._timed_steps is None:
            self._timed_steps = deque(maxlen=_KEPT_STEPS), deque(maxlen=_KEPT_STEPS)
            owner, name = self._drafting_method()
            if owner is not None:  # Only the last stage of a pipeline drafts.
                setattr(owner, name, self._timed(getattr(owner, name)))
        by_kind = (list(_shares(steps)) for steps in self._timed_steps)
        return next((median(shares) for shares in by_kind if len(shares) >= _MIN_STEPS), None)

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        step, self._step_events = scheduler_output, None
        if self._timed_steps is not None and step.num_scheduled_tokens and self._is_at_k_0(step):
            drafts = sum(map(len, step.scheduled_spec_decode_tokens.values()))
            has_prefill = step.total_num_scheduled_tokens > len(step.num_scheduled_tokens) + drafts
            self._step_events = [self._event()]
            self._timed_steps[has_prefill].append(self._step_events)
        return super().execute_model(step)

    def _drafting_method(self) -> tuple[object, str]:
        return self.model_runner.speculator, "propose"

    def _is_at_k_0(self, step: SchedulerOutput) -> bool:
        command = command_of(step, LookupCommand)
        return not (command.k if command else step.num_spec_tokens_to_schedule)

    def _timed(self, propose: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            events, self._step_events = self._step_events, None
            if events is None:
                return propose(*args, **kwargs)
            before, drafts = self._event(), propose(*args, **kwargs)
            events += [before, self._event()]
            return drafts

        return timed

    def _event(self) -> Any:
        event: Any = (
            _HostEvent()
            if self.device.type == "cpu"
            else torch.Event(self.device, enable_timing=True)
        )
        event.record()
        return event


def _shares(steps: deque[list[Any]]) -> Iterator[float]:
    for start, before, after in (events for events in steps if len(events) == 3):
        if after.query() and 0 < (whole := start.elapsed_time(after)) > before.elapsed_time(after):
            yield before.elapsed_time(after) / whole
