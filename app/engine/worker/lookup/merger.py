"""One V2 worker's lookup: it follows the runner's requests, and merges each step's drafts."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ...messages import wire
from ...messages.lookup_report import LookupReport
from .tables import NO_RING, NewRequest, Ring, Tables

logger = logging.getLogger("vllm.draftgate")  # A worker has only vLLM's log.


class PendingReport(NamedTuple):
    """A report whose records may still be on their way from the device."""

    req_ids: Sequence[str] = ()
    records: torch.Tensor | None = None
    depth: int = 0
    width: int = 0
    failure: str | None = None

    def read(self) -> LookupReport:
        records = b"" if self.records is None else self.records.numpy().tobytes()
        return LookupReport(self.req_ids, records, self.depth, self.width, self.failure)


class DraftMerger:
    def __init__(self, settings: wire.LookupSettings, states: Any) -> None:
        """`states` is the runner's `RequestState`."""
        self._settings, self._states = settings, states
        self._drafts = torch.zeros_like(states.draft_tokens)
        self._width: int = self._drafts.shape[1]
        self._command: wire.LookupCommand | None = None
        self._sharing: set[str] = set()
        # The reports on the drafts that this step verifies, and on the drafts that it makes.
        self._due: PendingReport | None = None
        self._next: PendingReport | None = None
        self._failure: str | None = None
        self._tables: Tables | None = None
        with self._guard():
            ring = Ring() if settings.shared else NO_RING
            histories, lengths = states.all_token_ids.gpu, states.total_len.gpu
            self._tables = Tables(histories, lengths, states.vocab_size, self._width, ring)
            self._tables.warm_up()

    def finish(self, scheduled: Any) -> None:
        """Before the runner frees the indices of finished and of preempted requests."""
        req_indices = self._states.req_id_to_index
        # Sorted, so that all ranks fill the ring alike.
        for req_id in sorted(self._sharing & scheduled.finished_req_ids):
            self._sharing.remove(req_id)
            if self._tables is not None and req_id in req_indices:
                with self._guard():
                    self._tables.share(req_indices[req_id])

    def begin(self, scheduled: Any) -> None:
        """After the runner has added the step's new requests."""
        self._command = getattr(scheduled, wire.COMMAND, None)
        if self._tables is not None and scheduled.scheduled_new_reqs:
            with self._guard():
                self._tables.add([self._new_request(new) for new in scheduled.scheduled_new_reqs])

    def depth(self, asked: int | None, dummy: bool) -> int:
        """How many tokens the drafter is to make, where the runner asks for `asked`."""
        max_depth = self._settings.depth if asked is None else min(asked, self._settings.depth)
        if dummy or self._command is None or self._tables is None:
            return max_depth
        return min(max_depth, self._command.depth)

    def merge(self, batch: Any, models: torch.Tensor, asked: int | None) -> torch.Tensor:
        """Merge the lookup into the model's drafts, and pad them to the full width."""
        rows, depth = models.shape
        drafts = self._drafts[:rows]
        self._due, self._next = self._next, None
        if self._tables is not None and self._command is not None and asked != 0:
            with self._guard():
                records = self._tables.merge(
                    batch.idx_mapping, models, self._command.override_lengths, drafts
                )
                self._next = PendingReport(list(batch.req_ids), records, depth, self._width)
                return drafts
        drafts.zero_()  # The target embeds every column, so the padding is a real token.
        drafts[:, :depth] = models
        return drafts

    def report(self) -> PendingReport | None:
        """The report for this step's output. Read it only once that output is on the host."""
        due, self._due = self._due, None
        # The output of a step without a command may be a warm-up's, which no scheduler sees.
        if self._failure is not None and self._command is not None:
            due = (due or PendingReport())._replace(failure=self._failure)
            self._failure = None
        return due

    def _new_request(self, new: Any) -> NewRequest:
        params, req_index = new.sampling_params, self._states.req_id_to_index[new.req_id]
        extra = wire.extra_args(params)
        scope = extra.get(wire.SCOPE, 0) if self._settings.shared else 0
        if scope:
            self._sharing.add(new.req_id)
        return NewRequest(
            req_index,
            prompt=int(self._states.prompt_len.np[req_index]),
            prefill=int(self._states.prefill_len.np[req_index]),
            limit=int(self._states.max_seq_len[req_index]),
            prediction=extra.get(wire.PREDICTION, ()),
            scope=scope,
        )

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            logger.exception("The lookup failed, so only the drafter drafts from now on.")
            self._tables, self._failure = None, type(error).__name__
