"""A vLLM plug-in that makes up what the mock's kernels do not compute: each step's tokens.

A greedy request gets one token again and again, and a sampled one any of four. No draft is
accepted, unless H100_ACCEPTS is set: then half of each is, and the lookup reports matches.
"""

import itertools
import os
from typing import Any

import numpy as np

FIRST_TOKEN, NUM_TOKENS = 12, 4
ACCEPTS = bool(os.environ.get("H100_ACCEPTS"))
RANDOM = np.random.default_rng()


def register() -> None:
    from vllm.v1.worker.gpu.async_utils import AsyncOutput
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    real_sample, real_get_output = GPUModelRunner.sample, AsyncOutput.get_output

    def sample(self: Any, hidden_states: Any, batch: Any, *args: Any) -> Any:
        results = real_sample(self, hidden_states, batch, *args)
        temperatures = self.sampler.sampling_states.temperature.np[batch.idx_mapping_np]
        results[0].made_up = _made_up(batch, temperatures)
        return results

    def get_output(self: Any) -> Any:
        tokens, counts, drafted = self.sampler_output.made_up
        self.sampled_token_ids[:], self.num_sampled_tokens_np[:] = tokens[:, None], counts
        for name in ("num_drafted_tokens_per_req_np", "num_verified_tokens_per_req_np"):
            if getattr(self, name, None) is not None:
                getattr(self, name)[:] = drafted
        if self.logprobs_tensors is not None:
            _fill_logprobs(self.logprobs_tensors, np.repeat(tokens, 1 + drafted))
        return real_get_output(self)

    GPUModelRunner.sample, AsyncOutput.get_output = sample, get_output
    _report_drafts()
    _replace_kernels()


def _made_up(batch: Any, temperatures: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each request: its token, how often the step gives it, and its draft's length."""
    drafted = np.diff(batch.cu_num_logits_np) - 1
    prefilled = batch.num_computed_prefill_tokens_np + batch.num_scheduled_tokens
    counts = (prefilled >= batch.prefill_len_np) * (1 + ACCEPTS * (drafted + 1) // 2)
    tokens = np.full(len(counts), FIRST_TOKEN)
    if temperatures.any():
        tokens += RANDOM.integers(NUM_TOKENS, size=len(tokens)) * (temperatures > 0)
    return tokens, counts, drafted


def _fill_logprobs(logprobs: Any, tokens: np.ndarray) -> None:
    """The first column is the chosen token, and the others are the likeliest."""
    ids = logprobs.logprob_token_ids.numpy()
    ids[:, 0], ids[:, 1:] = tokens, FIRST_TOKEN + np.arange(ids.shape[1] - 1)
    logprobs.logprobs.numpy()[:] = FIRST_TOKEN - 1 - ids
    logprobs.selected_token_ranks.numpy()[:] = 1 + tokens - FIRST_TOKEN


def _report_drafts() -> None:
    """Write the lookup's records, so that the scheduler has drafts to grade as it does on a GPU."""
    from draftgate.speculation.lookup import records
    from draftgate.speculation.lookup.draft import CONTEXT, PREDICTION
    from draftgate.speculation.lookup.kernels.tables import Tables

    real_merge, texts = Tables.merge, itertools.cycle([CONTEXT, PREDICTION, PREDICTION])

    def merge(self: Any, req_indices: Any, models: Any, *args: Any) -> Any:
        copied = real_merge(self, req_indices, models, *args)
        rows, k = copied.numpy(), models.shape[1]
        rows[:, : records.FOUND_TEXT] = 1, k, 0, k
        if ACCEPTS:  # The model's first token is kept, and a match gives the rest.
            rows[:, records.NUM_KEPT] = kept = min(k, 1)
            rows[:, records.TAIL_TEXT : records.TOKENS] = next(texts), 8, self._width - kept
            rows[:, records.TOKENS :] = FIRST_TOKEN
        return copied

    Tables.merge = merge


def _replace_kernels() -> None:
    """Those that the host cannot go on without."""
    import torch
    from vllm.model_executor.layers import logits_processor

    real_unique = torch.unique

    def unique(values: Any, **options: Any) -> Any:
        """LoRA calls it, and its kernel would give the size of the result."""
        if not values.is_cuda:
            return real_unique(values, **options)
        found = real_unique(torch.zeros_like(values, device="cpu"), **options)
        return torch.utils._pytree.tree_map(lambda one: one.to(values.device), found)

    torch.unique = unique
    logits_processor._flashinfer_topk = lambda: None  # DFlash2's, which nvcc would compile.
