"""In a worker: copy the hidden states of the marked requests, and send them to the trainer.

A step never waits for this. The copy to the host is asynchronous, a thread sends it, and it is
dropped if the trainer is slow or gone.
"""

import contextlib
import itertools
import logging
import os
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from multiprocessing import connection
from typing import Any

import numpy as np
import torch
from vllm.distributed import get_pp_group, get_tp_group
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.worker_base import WorkerBase

from ..speculation.lookup.messages import RequestArgs
from ..speculation.settings import SwapSettings
from .messages import MAX_CAPTURED, PROMPT_TOKENS, CapturedSequence, Rows, capture_socket

logger = logging.getLogger("vllm.draftgate")  # A worker has only vLLM's log.

# Waits for a step's copy to the host, and gives it.
_Read = Callable[[], Rows]

_MAX_WAITING_STEPS = 256
_VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_NO_ROWS = np.empty(0, np.int64), np.empty(0, np.int64), np.empty((0, 0), np.int16)


class CapturingWorker(WorkerBase):  # type: ignore[misc]
    _sender: "_Sender | None" = None
    _reserve: torch.Tensor | None = None

    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        self._captured: dict[str, CapturedSequence] = {}
        self._has_logged_failure = False
        # Every rank of a tensor-parallel group has the same hidden states.
        if get_pp_group().is_last_rank and get_tp_group().rank_in_group == 0:
            self._sender = _Sender()
        if self._hosts_trainer() and self.device.type != "cpu":
            # vLLM sizes the KV cache from the memory that is free after this.
            size = SwapSettings.required(self.vllm_config).trainer_bytes or 0
            self._reserve = torch.empty(size, dtype=torch.uint8, device=self.device)

    def draftgate_release_reserve(self) -> dict[str, str] | None:
        """Free the trainer's memory. Returns the variables that put it on this worker's device."""
        if not self._hosts_trainer():
            return None
        if self._reserve is not None:
            self._reserve = None
            torch.accelerator.empty_cache()
        visible = {name: os.environ[name] for name in _VISIBLE_DEVICES if name in os.environ}
        return visible | {"LOCAL_RANK": str(self.device.index or 0)}

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        if self._sender is not None:
            self._guarded(partial(self._follow_requests, scheduler_output))
        return super().execute_model(scheduler_output)

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        # This comes first, because the drafter may write over the target's hidden states.
        if self._captured and self.model_runner.execute_model_state is not None:
            self._guarded(self._capture_step)
        return super().sample_tokens(*args, **kwargs)

    def _hosts_trainer(self) -> bool:
        return bool(self.rank == 0 and self.parallel_config.data_parallel_index == 0)

    def _follow_requests(self, step: SchedulerOutput) -> None:
        for request in step.scheduled_new_reqs:
            team = RequestArgs.of(request.sampling_params).capture_team
            if team and len(self._captured) < MAX_CAPTURED:
                sequence = CapturedSequence(
                    request.req_id, team, len(request.prompt_token_ids or ())
                )
                self._captured[request.req_id] = sequence
        if ended := self._captured.keys() & step.finished_req_ids:
            for req_id in ended:
                del self._captured[req_id]
            self._send(partial(Rows, [*self._captured.values()], {}, *_NO_ROWS))

    def _step_layout(self) -> tuple[Any, ...]:
        """The request ids, and on the host each one's first row and its number of cached tokens.

        Then, on the device, each row's token and position.
        """
        batch = self.model_runner.execute_model_state.input_batch
        starts, computed = batch.query_start_loc_np, batch.num_computed_tokens_np
        return batch.req_ids, starts, computed, batch.input_ids, batch.positions

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def _capture_step(self) -> None:
        req_ids, starts, computed, tokens, positions = self._step_layout()
        spans = _spans(self._captured, req_ids, starts, computed)
        if not spans:
            return
        state = self.model_runner.execute_model_state
        rows = torch.from_numpy(np.concatenate([np.arange(*span) for span in spans.values()]))
        on_gpu = tokens.is_cuda
        rows = rows.pin_memory().to(tokens.device, non_blocking=True) if on_gpu else rows
        layers = [*(state.aux_hidden_states or ()), state.hidden_states]
        states = torch.cat([layer[rows] for layer in layers], dim=1).to(torch.bfloat16)
        copies = [
            tensor.to("cpu", non_blocking=True)
            for tensor in (tokens[rows], positions[rows], states.view(torch.int16))
        ]
        copied = torch.cuda.current_stream().record_event() if on_gpu else None
        sequences = [*self._captured.values()]
        counts = {req_id: end - start for req_id, (start, end) in spans.items()}

        def read() -> Rows:
            if copied is not None:
                copied.synchronize()
            return Rows(sequences, counts, *(copy.numpy() for copy in copies))

        self._send(read)

    def _send(self, read: _Read) -> None:
        assert self._sender is not None
        self._sender.put(read)

    def _guarded(self, call: Callable[[], None]) -> None:
        """The capture changes nothing that a step reads, so serving can go on after any error."""
        try:
            call()
        except Exception as error:
            if not self._has_logged_failure:
                logger.exception("The capture for --learn failed. Later errors are only counted.")
            self._captured, self._has_logged_failure = {}, True
            self._send(partial(Rows, [], {}, *_NO_ROWS, type(error).__name__))


def _spans(
    captured: Mapping[str, CapturedSequence],
    req_ids: Sequence[str],
    starts: Sequence[int],
    computed: Sequence[int],
) -> dict[str, tuple[int, int]]:
    """The rows of the step to copy for each captured request."""
    spans = {}
    for index, req_id in enumerate(req_ids):
        if (sequence := captured.get(req_id)) is not None:
            start, end = int(starts[index]), int(starts[index + 1])
            too_early = max(0, sequence.prompt_length - PROMPT_TOKENS - int(computed[index]))
            # After a preemption, one step may compute a whole long answer again.
            if (start := max(start + too_early, end - PROMPT_TOKENS)) < end:
                spans[req_id] = start, end
    return spans


class _Sender:
    def __init__(self) -> None:
        self._waiting: queue.Queue[tuple[int, _Read]] = queue.Queue(_MAX_WAITING_STEPS)
        self._numbers = itertools.count()
        threading.Thread(target=self._run, name="draftgate-capture", daemon=True).start()

    def put(self, read: _Read) -> None:
        with contextlib.suppress(queue.Full):
            self._waiting.put_nowait((next(self._numbers), read))

    def _run(self) -> None:
        trainer = None
        while True:
            number, read = self._waiting.get()
            rows = read()._replace(number=number)
            try:
                trainer = trainer or connection.Client(capture_socket())
                trainer.send(rows)
            except (OSError, KeyError):  # The trainer is restarting, or is on another node.
                trainer = None
