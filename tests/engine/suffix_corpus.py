"""Run vLLM's V2 suffix speculator with `suffix_scopes`, and print what each request is drafted.

With the names of GPUs, compile its kernel for those instead, and print each binary's size.
"""

import inspect
import json
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import torch
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from vllm.v1.worker.gpu.spec_decode.suffix import speculator as suffix

from app.patching.tools import extend
from app.speculation.lookup.messages import REQUEST_ARGS, RequestArgs
from app.speculation.worker.suffix import ScopedSuffixSpeculator
from tests.engine.kernel_compilation import TARGETS, Compiling

SLOTS, LENGTH, K = 3, 64, 3
PROMPT, ANSWER = [1, 2, 3, 4, 5], [11, 12, 13, 14, 15, 16]
# So large that there is room for only two scopes.
VOCABULARY = 2**28


class Worker:
    def __init__(self):
        self.tokens = torch.zeros(SLOTS, LENGTH, dtype=torch.int32)
        self.states = SimpleNamespace(
            all_token_ids=SimpleNamespace(gpu=self.tokens),
            total_len=SimpleNamespace(gpu=torch.zeros(SLOTS, dtype=torch.int32)),
            prompt_len=SimpleNamespace(np=[len(PROMPT)] * SLOTS),
            req_id_to_index={str(slot): slot for slot in range(SLOTS)},
            vocab_size=VOCABULARY,
        )
        config = SimpleNamespace(
            scheduler_config=SimpleNamespace(max_num_seqs=SLOTS),
            model_config=SimpleNamespace(max_model_len=LENGTH),
            speculative_config=SimpleNamespace(
                num_speculative_tokens=K,
                suffix_decoding_max_tree_depth=24,
                suffix_decoding_corpus_tokens=128,
                suffix_decoding_max_cached_requests=10,
                enable_adaptive_verification=False,
            ),
        )
        scoped = extend(suffix.SuffixSpeculator, ScopedSuffixSpeculator)
        # vLLM passes the states only to a speculator that names them.
        assert "req_states" in inspect.signature(scoped).parameters
        self.speculator = scoped(config, torch.device("cpu"), self.states)

    def add(self, slot, scope, tokens):
        self.tokens[slot, : len(tokens)] = torch.tensor(tokens)
        self.states.total_len.gpu[slot] = len(tokens)
        params = SimpleNamespace(extra_args={REQUEST_ARGS: RequestArgs(scope=scope)})
        new = SimpleNamespace(req_id=str(slot), sampling_params=params)
        self.speculator.after_forward(SimpleNamespace(scheduled_new_reqs=[new]))

    def answer(self, scope, tokens):
        self.add(0, scope, PROMPT + tokens)
        self.speculator.on_requests_finished({"0"})
        assert self.tokens.max() < 100

    def drafts(self, *slots):
        batch = SimpleNamespace(num_reqs=len(slots), idx_mapping=torch.tensor(slots).int())
        ones, last = torch.ones(SLOTS, dtype=torch.int32), torch.zeros(SLOTS, dtype=torch.int64)
        drafts = self.speculator.propose(batch, *[None] * 4, ones, ones, last, *[None] * 3)
        return [row[:n] for row, n in zip(drafts.tolist(), self.speculator.num_valid, strict=False)]


def drafted(worker):
    worker.answer(7, ANSWER)
    worker.add(1, 8, PROMPT + ANSWER[:1])
    worker.add(2, 7, PROMPT + ANSWER[:1])
    seen = {"same and other": worker.drafts(2, 1)}
    worker.answer(8, [11, 22, 23, 24])
    seen["each its own"] = worker.drafts(2, 1)
    worker.add(0, 9, PROMPT + ANSWER[:1])  # It gets the offset of scope 7, whose request runs on.
    seen["heir and evicted"] = worker.drafts(0, 2)
    worker.speculator.on_requests_finished({"2"})
    worker.answer(9, [11, 32, 33, 34])
    worker.add(0, 9, PROMPT + ANSWER[:1])
    seen["heir, evicted and other"] = worker.drafts(0, 2, 1)
    return seen


class _Compiling(Compiling):
    def compile(self, *args, num_warps, **named):
        """vLLM passes the constants by name."""
        constants = [named[name] for name in self.kernel.arg_names[len(args) :]]
        super().compile(*args, *constants, num_warps=num_warps)


def compiled(worker, gpus):
    kernel, sizes = suffix._suffix_finalize_kernel, {gpu: {} for gpu in gpus}
    suffix._suffix_local_scan_kernel = MagicMock()
    for gpu in gpus:
        suffix._suffix_finalize_kernel = _Compiling(kernel, TARGETS[gpu], sizes[gpu])
        worker.drafts(0)
    return sizes


def splat(builder, block, scalar):
    """Triton's interpreter gives a comparison of scalars their type, and then refuses the mask."""
    return TensorHandle(np.full(block.shape, scalar.data.item(), scalar.data.dtype), scalar.dtype)


if __name__ == "__main__":
    suffix.async_tensor_h2d = lambda values, device, dtype: torch.tensor(values, dtype=dtype)
    InterpreterBuilder.create_splat = splat
    print(json.dumps(compiled(Worker(), sys.argv[1:]) if sys.argv[1:] else drafted(Worker())))
