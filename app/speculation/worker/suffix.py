"""vLLM's `suffix` drafts from everyone's answers, so a team could find out another's by its speed.

Here the corpus on the device is still one, but each scope has token ids of its own in it.
A scope's offset is added to the tokens of its answers as they enter the corpus, and to the last
tokens of its requests as they search it. So vLLM's own search can match nothing of another
scope, and the scopes share the corpus's room as they need it. A step launches no further kernel.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
import triton
import triton.language as tl
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.spec_decode.suffix import speculator as suffix
from vllm.v1.worker.gpu.spec_decode.suffix.speculator import _corpus_draft as vllm_corpus_draft
from vllm.v1.worker.gpu.states import RequestState

from ..lookup.messages import RequestArgs
from .speculator import SpeculatorExtension

# vLLM's kernel passes on no pointer of ours, so our state lies behind its hash table. That is the
# address of the requests' tokens, the bytes in a row of them, and then for each request's slot
# its offset and room for its last tokens.
_HEADER = tl.constexpr(2)
_LONGEST_KEY = tl.constexpr(4)


@triton.jit
def corpus_draft(
    row: tl.tensor,
    seq_len: tl.tensor,
    table: tl.tensor,
    corpus: tl.tensor,
    corpus_len: tl.tensor,
    HASH_MUL: tl.constexpr,
    NUM_BUCKETS: tl.constexpr,
    SLOTS: tl.constexpr,
    MAX_DEPTH: tl.constexpr,
    DEPTH_PO2: tl.constexpr,
    K: tl.constexpr,
    K_PO2: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Stands in for vLLM's `_corpus_draft`, and calls it in the request's scope."""
    TAIL: tl.constexpr = max(DEPTH_PO2, _LONGEST_KEY)
    header = table + 2 * NUM_BUCKETS * SLOTS
    slot = (row.to(tl.int64) - tl.load(header)) // tl.load(header + 1)
    state = header + _HEADER + slot * (1 + TAIL)
    offset, tail = tl.load(state), state + 1
    length, places = tl.minimum(seq_len, TAIL), tl.arange(0, TAIL)
    tokens = tl.load(row + seq_len - length + places, mask=places < length, other=0)
    tl.store(tail + places, tokens + offset)
    tl.debug_barrier()  # Other threads of this program read what was stored.
    matched, draft, count = vllm_corpus_draft(
        tail,
        length,
        table,
        corpus,
        corpus_len,
        HASH_MUL,
        NUM_BUCKETS,
        SLOTS,
        MAX_DEPTH,
        DEPTH_PO2,
        K,
        K_PO2,
    )
    return matched, tl.maximum(draft - offset, 0), count


class ScopedSuffixSpeculator(SpeculatorExtension):
    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        suffix._corpus_draft = corpus_draft  # vLLM's kernel calls this function by its name.
        super().__init__(vllm_config, device, req_states)
        ingest = super().on_requests_finished
        self._scopes = ScopedCorpus(self, ingest) if self.has_corpus else None

    def after_forward(self, step: SchedulerOutput) -> None:
        if self._scopes is not None:
            for new in step.scheduled_new_reqs:
                self._scopes.add_request(new.req_id, RequestArgs.of(new.sampling_params).scope)

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        if self._scopes is not None:
            self._scopes.on_requests_finished(finished_req_ids)
        else:
            super().on_requests_finished(finished_req_ids)


class ScopedCorpus:
    def __init__(self, speculator: suffix.SuffixSpeculator, ingest: Callable[[Any], None]) -> None:
        """`ingest` is vLLM's own method, which adds finished requests to the corpus."""
        self._states, self._corpus = speculator.req_states, speculator.corpus
        self._tokens = self._states.all_token_ids.gpu
        self._ingest = ingest
        # Twice the vocabulary, because some models put ids beyond it in a prompt, for media.
        self._span = 2 * self._states.vocab_size
        # The last offset is never in the corpus, so a request that has it matches nothing.
        *self._free, self._nowhere = range(0, 2**31 - self._span, self._span)
        # The scope that has gone longest without a new request is first.
        self._offsets: OrderedDict[int, int] = OrderedDict()
        self._scope_of_slot: dict[int, int] = {}
        self._offset_of_slot = self._extend_table(speculator)

    def _extend_table(self, speculator: suffix.SuffixSpeculator) -> torch.Tensor:
        tail = max(triton.next_power_of_2(speculator.max_depth), _LONGEST_KEY.value)
        table, slots = speculator.table, len(self._tokens)
        header = [self._tokens.data_ptr(), self._tokens.stride(0) * self._tokens.element_size()]
        states = table.new_zeros(slots * (1 + tail))
        whole = torch.cat([table.flatten(), table.new_tensor(header), states])
        speculator.table = whole[: table.numel()].view_as(table)
        return whole[-len(states) :: 1 + tail]

    def add_request(self, req_id: str, scope: int) -> None:
        if scope not in self._offsets:
            self._offsets[scope] = self._free.pop() if self._free else self._evict_oldest()
        self._offsets.move_to_end(scope)
        slot = self._states.req_id_to_index[req_id]
        self._scope_of_slot[slot] = scope
        self._offset_of_slot[slot].fill_(self._offsets[scope])

    def on_requests_finished(self, req_ids: Iterable[str]) -> None:
        rows = {}
        for req_id in req_ids:
            slot = self._states.req_id_to_index.get(req_id)
            if slot is not None and (scope := self._scope_of_slot[slot]) in self._offsets:
                rows[req_id] = self._tokens[slot], self._offsets[scope]
        for row, offset in rows.values():
            row.add_(offset)
        self._ingest(rows)
        # The slot's next request overwrites only part of the row, and the rest must be valid ids.
        for row, offset in rows.values():
            row.sub_(offset)

    def _evict_oldest(self) -> int:
        """Each `cache_salt` is a scope, and 31 bits have room for some thousands."""
        _, offset = self._offsets.popitem(last=False)
        self._corpus.masked_fill_(self._corpus // self._span == offset // self._span, -1)
        self._offset_of_slot.masked_fill_(self._offset_of_slot == offset, self._nowhere)
        return offset
