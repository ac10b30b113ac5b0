"""One V2 worker's lookup: it follows the runner's requests, and merges each step's drafts.

Under tensor parallelism every rank must verify the same tokens. So only the first rank, whose
output the scheduler reads, looks up, and it broadcasts the merged drafts. Whether a step has that
broadcast depends on the scheduler's command alone, never on an error in one rank.
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from vllm.distributed import GroupCoordinator
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.states import RequestState

from ..messages import command_of
from ..settings import LookupSettings
from .kernels.tables import NO_RING, NewRequest, Ring, Tables
from .messages import LookupCommand, LookupReport, RequestArgs

logger = logging.getLogger("vllm.draftgate")  # A worker has only vLLM's log.


class _UnreadReport(NamedTuple):
    """A report whose records may still be on their way from the device."""

    req_ids: Sequence[str] = ()
    records: torch.Tensor | None = None
    width: int = 0
    failure: str | None = None

    def read(self) -> LookupReport:
        records = b"" if self.records is None else self.records.numpy().tobytes()
        return LookupReport(self.req_ids, records, self.width, self.failure)


class DraftMerger:
    def __init__(
        self, settings: LookupSettings, states: RequestState, groups: Sequence[GroupCoordinator]
    ) -> None:
        """`groups` hold the ranks that share a step."""
        self._settings, self._states = settings, states
        self._groups = [group for group in groups if group.world_size > 1]
        self._drafts = torch.zeros_like(states.draft_tokens)
        self._width: int = self._drafts.shape[1]
        self._command: LookupCommand | None = None
        self._sharing: set[str] = set()
        # The report on the drafts that the next step verifies.
        self._report: _UnreadReport | None = None
        self._failure: str | None = None
        # None on the other ranks, and after an error.
        self._tables: Tables | None = None
        if not any(group.rank_in_group for group in groups):
            ring = Ring() if settings.shared else NO_RING
            histories, lengths = states.all_token_ids.gpu, states.total_len.gpu
            self._tables = Tables(histories, lengths, states.vocab_size, self._width, ring)
            self._tables.warm_up()
        # The first broadcast takes memory for a communicator, before the KV cache is sized.
        self._broadcast(self._drafts)

    def finish(self, scheduled: SchedulerOutput) -> None:
        """Before the runner frees the indices of finished and of preempted requests."""
        req_indices = self._states.req_id_to_index
        for req_id in self._sharing & scheduled.finished_req_ids:
            self._sharing.remove(req_id)
            if self._tables is not None and req_id in req_indices:
                with self._guard():
                    self._tables.share(req_indices[req_id])

    def begin(self, scheduled: SchedulerOutput) -> None:
        """After the runner has added the step's new requests."""
        self._command = command_of(scheduled, LookupCommand)
        if self._tables is not None and scheduled.scheduled_new_reqs:
            with self._guard():
                self._tables.add([self._new_request(new) for new in scheduled.scheduled_new_reqs])

    def drafters_k(self, asked: int | None, dummy: bool) -> int:
        """How many tokens the drafter is to propose, where the runner asks for `asked`."""
        max_k = self._settings.max_k if asked is None else min(asked, self._settings.max_k)
        if dummy or self._command is None:
            return max_k
        return min(max_k, self._command.k)

    def merge(self, batch: InputBatch, models: torch.Tensor, asked: int | None) -> torch.Tensor:
        """Merge the lookup into the model's drafts, and pad them to the full width."""
        drafts = self._drafts[: len(models)]
        command = None if asked == 0 else self._command
        self._report = command and self._look_up(batch, models, command, drafts)
        if self._report is None:
            drafts.zero_()  # The target embeds every column, so the padding is a real token.
            drafts[:, : models.shape[1]] = models
        if command is not None:
            self._broadcast(drafts)
        return drafts

    def take_report(self) -> _UnreadReport | None:
        """For the output of the step that is running. Read it once that output is on the host."""
        report, self._report = self._report, None
        return report if self._failure is None else _UnreadReport(failure=self._failure)

    def _broadcast(self, drafts: torch.Tensor) -> None:
        for group in self._groups:
            group.broadcast(drafts)

    def _look_up(
        self, batch: InputBatch, models: torch.Tensor, command: LookupCommand, drafts: torch.Tensor
    ) -> _UnreadReport | None:
        if self._tables is None:
            return None
        with self._guard():
            lengths = command.override_lengths
            records = self._tables.merge(batch.idx_mapping, models, lengths, drafts)
            return _UnreadReport(list(batch.req_ids), records, self._width)
        return None

    def _new_request(self, new: NewRequestData) -> NewRequest:
        req_index, args = (
            self._states.req_id_to_index[new.req_id],
            RequestArgs.of(new.sampling_params),
        )
        scope = args.scope if self._settings.shared else 0
        if scope:
            self._sharing.add(new.req_id)
        return NewRequest(
            req_index,
            prompt=int(self._states.prompt_len.np[req_index]),
            prefill=int(self._states.prefill_len.np[req_index]),
            limit=int(self._states.max_seq_len[req_index]),
            prediction=args.prediction,
            scope=scope,
        )

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            logger.exception("The lookup failed, so only the drafter drafts from now on.")
            self._tables, self._failure = None, type(error).__name__
