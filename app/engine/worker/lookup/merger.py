"""One V2 worker's lookup: it follows the runner's requests, and merges each step's drafts."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ...messages import wire
from ...messages.lookup_report import Report
from .tables import NO_RING, Arrival, Ring, Tables

logger = logging.getLogger("vllm.draftgate")  # A worker has only vLLM's log.


class Unread(NamedTuple):
    """A report whose records may still be on their way from the device."""

    request_ids: Sequence[str] = ()
    records: torch.Tensor | None = None
    depth: int = 0
    width: int = 0
    failure: str | None = None

    def read(self) -> Report:
        records = b"" if self.records is None else self.records.numpy().tobytes()
        return Report(self.request_ids, records, self.depth, self.width, self.failure)


class Merger:
    def __init__(self, settings: wire.LookupSettings, states: Any) -> None:
        """`states` is the runner's `RequestState`."""
        self._settings, self._states = settings, states
        self._drafts = torch.zeros_like(states.draft_tokens)
        self._width: int = self._drafts.shape[1]
        self._order: wire.Order | None = None
        self._sharing: set[str] = set()
        # The report on the drafts that this step verifies, and that on those which it makes.
        self._due: Unread | None = None
        self._next: Unread | None = None
        self._failure: str | None = None
        self._tables: Tables | None = None
        with self._guard():
            ring = Ring() if settings.shared else NO_RING
            histories, lengths = states.all_token_ids.gpu, states.total_len.gpu
            self._tables = Tables(histories, lengths, states.vocab_size, self._width, ring)
            self._tables.warm_up()

    def finish(self, scheduled: Any) -> None:
        """Before the runner frees the places of finished and of preempted requests."""
        places = self._states.req_id_to_index
        # Sorted, so that all ranks fill the ring alike.
        for request_id in sorted(self._sharing & scheduled.finished_req_ids):
            self._sharing.remove(request_id)
            if self._tables is not None and request_id in places:
                with self._guard():
                    self._tables.share(places[request_id])

    def begin(self, scheduled: Any) -> None:
        """After the runner has added the step's new requests."""
        self._order = getattr(scheduled, wire.ORDER, None)
        if self._tables is not None and scheduled.scheduled_new_reqs:
            with self._guard():
                self._tables.add([self._arrival(new) for new in scheduled.scheduled_new_reqs])

    def depth(self, tokens: int | None, dummy: bool) -> int:
        """How many tokens the drafter is to make, where the runner asks for `tokens`."""
        most = self._settings.depth if tokens is None else min(tokens, self._settings.depth)
        if dummy or self._order is None or self._tables is None:
            return most
        return min(most, self._order.depth)

    def merge(self, batch: Any, models: torch.Tensor, tokens: int | None) -> torch.Tensor:
        """Drafts of the full width, from the model's."""
        rows, depth = models.shape
        drafts = self._drafts[:rows]
        self._due, self._next = self._next, None
        if self._tables is not None and self._order is not None and tokens != 0:
            with self._guard():
                records = self._tables.merge(
                    batch.idx_mapping, models, self._order.overrules, drafts
                )
                self._next = Unread(list(batch.req_ids), records, depth, self._width)
                return drafts
        drafts.zero_()  # The target embeds every column, so the padding is a real token.
        drafts[:, :depth] = models
        return drafts

    def report(self) -> Unread | None:
        """For this step's output, and to be read once that has been copied."""
        due, self._due = self._due, None
        # The output of a step without an order may be a warm-up's, which no scheduler sees.
        if self._failure is not None and self._order is not None:
            due = (due or Unread())._replace(failure=self._failure)
            self._failure = None
        return due

    def _arrival(self, new: Any) -> Arrival:
        params, place = new.sampling_params, self._states.req_id_to_index[new.req_id]
        extra = wire.extra_args(params)
        scope = extra.get(wire.SCOPE, 0) if self._settings.shared else 0
        if scope:
            self._sharing.add(new.req_id)
        return Arrival(
            place,
            prompt=int(self._states.prompt_len.np[place]),
            prefill=int(self._states.prefill_len.np[place]),
            limit=int(self._states.max_seq_len[place]),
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
