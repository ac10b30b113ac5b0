"""Fill in a draft model's KV cache for the steps that it rested through. CPU, V1 runner.

What it has missed is marked for each slot of the cache, not for each request, because the prefix
cache hands one request's blocks on to others.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.v1.attention.backend import CommonAttentionMetadata

from ..messages.skip_drafter import MAX_GUESSES, Report


class Span(NamedTuple):
    """Positions of the request in one row of the batch."""

    row: int
    start: int
    end: int


class DraftKvBackfill:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        cache = runner.kv_cache_config
        block = max(group.kv_cache_spec.block_size for group in cache.kv_cache_groups)
        self._stale = torch.zeros(cache.num_blocks * block, dtype=torch.bool)
        self._blocks: Any = None
        # The requests of the last step, if it drafted.
        self._current: set[str] = set()

    def step(self, attention: Any, drafts: bool, audition: str | None) -> Report | None:
        """Call it in every step, before the drafter would run."""
        batch, self._blocks = self._runner.input_batch, attention.block_table_tensor
        slots = attention.slot_mapping[: attention.num_actual_tokens]
        self._stale[slots[slots >= 0]] = not drafts
        current, self._current = self._current, set(batch.req_ids if drafts else ())
        if not drafts:
            row = batch.req_id_to_index.get(audition)
            return None if row is None else self._audition(row)
        # One by one, so that a prefix that several share is read once.
        spans = [self._claim(row) for row, name in enumerate(batch.req_ids) if name not in current]
        for together in self._passes(spans):
            self._read(together)
        read = sum(span.end - span.start for span in spans)
        return Report(read) if read else None

    def _audition(self, row: int) -> Report:
        """Whether the drafter's first choice was each of the last tokens of the request's answer.

        That is when a draft is accepted, for a greedy request and for a sampled one.
        """
        batch = self._runner.input_batch
        end = int(batch.num_computed_tokens_cpu[row])
        count = min(MAX_GUESSES, end + 1 - int(batch.num_prompt_tokens[row]))
        if count <= 0:  # It is being recomputed, after a preemption.
            return Report()
        span = Span(row, min(self._claim(row).start, end - count), end)
        hidden = torch.cat([self._read(together)[-count:] for together in self._passes([span])])
        logits = self._runner.drafter.model.compute_logits(hidden[-count:])
        if logits is None:  # Only the first rank has them.
            return Report()
        given = torch.from_numpy(batch.token_ids_cpu[row, end + 1 - count : end + 1])
        return Report(guesses=(logits.argmax(dim=-1) == given).tolist())

    def _claim(self, row: int) -> Span:
        """From the request's first stale position to this step. The caller must read it."""
        end = int(self._runner.input_batch.num_computed_tokens_cpu[row])
        slots = self._slots(Span(row, 0, end))
        stale = self._stale[slots].nonzero()
        self._stale[slots] = False
        return Span(row, int(stale[0]) if len(stale) else end, end)

    def _slots(self, span: Span) -> Any:
        size, positions = self._runner.drafter.block_size, torch.arange(span.start, span.end)
        return self._blocks[span.row, positions // size].long() * size + positions % size

    def _passes(self, spans: Sequence[Span]) -> Iterator[list[Span]]:
        """In order, and each within the tokens that the engine allows a step."""
        room = most = self._runner.max_num_tokens
        together: list[Span] = []
        for row, start, end in spans:
            while start < end:
                length = min(room, end - start)
                together.append(Span(row, start, start + length))
                start, room = start + length, room - length
                if not room:
                    yield together
                    together, room = [], most
        if together:
            yield together

    def _read(self, spans: Sequence[Span]) -> Any:
        drafter, tokens = self._runner.drafter, self._runner.input_batch.token_ids_cpu
        lengths = [span.end - span.start for span in spans]
        starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        ends = torch.tensor([span.end for span in spans], dtype=torch.int32)
        slots = torch.cat([self._slots(span) for span in spans])
        attention = CommonAttentionMetadata(
            query_start_loc=starts,
            query_start_loc_cpu=starts,
            seq_lens=ends,
            seq_lens_cpu_upper_bound=ends,
            num_reqs=len(spans),
            num_actual_tokens=len(slots),
            max_query_len=max(lengths),
            max_seq_len=int(ends.max()),
            block_table_tensor=self._blocks[[span.row for span in spans]],
            slot_mapping=slots,
        )
        _, by_layer = drafter.build_per_group_and_layer_attn_metadata(attention)
        with set_forward_context(
            by_layer,
            drafter.vllm_config,
            num_tokens=len(slots),
            cudagraph_runtime_mode=CUDAGraphMode.NONE,
            slot_mapping=dict.fromkeys(by_layer, slots),
        ):
            return drafter.model(
                input_ids=torch.cat([torch.from_numpy(tokens[r, a:b]) for r, a, b in spans]),
                positions=torch.cat([torch.arange(span.start, span.end) for span in spans]),
                inputs_embeds=None,
            )
