"""Backfill a draft model's KV cache for the steps in which it was skipped.

Missing entries are marked for each slot of the cache, not for each request, because the prefix
cache hands one request's blocks on to others.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.worker.gpu_model_runner import GPUModelRunner

from .skipping import MAX_SHADOW_TOKENS, DrafterReport


class TokenSpan(NamedTuple):
    """Positions of the request in one row of the batch."""

    row: int
    start: int
    end: int


class DraftKvBackfill:
    def __init__(self, runner: GPUModelRunner) -> None:
        self._runner = runner
        cache = runner.kv_cache_config
        block = max(group.kv_cache_spec.block_size for group in cache.kv_cache_groups)
        self._stale = torch.zeros(cache.num_blocks * block, dtype=torch.bool)
        self._blocks: Any = None
        # The requests of the last step, if it drafted.
        self._up_to_date: set[str] = set()

    def step(
        self, attention: CommonAttentionMetadata, drafts: bool, shadow_req_id: str | None
    ) -> DrafterReport | None:
        """Call it in every step, before the drafter would run."""
        batch, self._blocks = self._runner.input_batch, attention.block_table_tensor
        slots = attention.slot_mapping[: attention.num_actual_tokens]
        self._stale[slots[slots >= 0]] = not drafts
        up_to_date, self._up_to_date = self._up_to_date, set(batch.req_ids if drafts else ())
        if not drafts:
            row = batch.req_id_to_index.get(shadow_req_id)
            return None if row is None else self._shadow_draft(row)
        # The spans are claimed one by one, so that a shared prefix is prefilled only once.
        spans = [
            self._claim(row) for row, req_id in enumerate(batch.req_ids) if req_id not in up_to_date
        ]
        for chunk in self._passes(spans):
            self._prefill(chunk)
        num_tokens = sum(span.end - span.start for span in spans)
        return DrafterReport(num_tokens) if num_tokens else None

    def _shadow_draft(self, row: int) -> DrafterReport:
        """For each of the answer's last tokens, whether it was the drafter's first choice.

        A draft token is accepted in exactly that case, whether the request is greedy or sampled.
        """
        batch = self._runner.input_batch
        end = int(batch.num_computed_tokens_cpu[row])
        count = min(MAX_SHADOW_TOKENS, end + 1 - int(batch.num_prompt_tokens[row]))
        if count <= 0:  # The request is being recomputed, after a preemption.
            return DrafterReport()
        span = TokenSpan(row, min(self._claim(row).start, end - count), end)
        hidden = torch.cat([self._prefill(chunk)[-count:] for chunk in self._passes([span])])
        logits = self._runner.drafter.model.compute_logits(hidden[-count:])
        if logits is None:  # Only the first rank has the logits.
            return DrafterReport()
        output = torch.from_numpy(batch.token_ids_cpu[row, end + 1 - count : end + 1])
        return DrafterReport(shadow_hits=(logits.argmax(dim=-1) == output).tolist())

    def _claim(self, row: int) -> TokenSpan:
        """From the request's first stale position to this step. The caller must prefill it."""
        end = int(self._runner.input_batch.num_computed_tokens_cpu[row])
        slots = self._slots(TokenSpan(row, 0, end))
        stale = self._stale[slots].nonzero()
        self._stale[slots] = False
        return TokenSpan(row, int(stale[0]) if len(stale) else end, end)

    def _slots(self, span: TokenSpan) -> Any:
        size, positions = self._runner.drafter.block_size, torch.arange(span.start, span.end)
        return self._blocks[span.row, positions // size].long() * size + positions % size

    def _passes(self, spans: Sequence[TokenSpan]) -> Iterator[list[TokenSpan]]:
        """Split the spans, in order, into forward passes of at most `max_num_tokens`."""
        room = max_tokens = self._runner.max_num_tokens
        chunk: list[TokenSpan] = []
        for row, start, end in spans:
            while start < end:
                length = min(room, end - start)
                chunk.append(TokenSpan(row, start, start + length))
                start, room = start + length, room - length
                if not room:
                    yield chunk
                    chunk, room = [], max_tokens
        if chunk:
            yield chunk

    def _prefill(self, spans: Sequence[TokenSpan]) -> Any:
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
