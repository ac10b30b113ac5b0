"""On the V2 runner of vLLM 0.32 and 0.33, a draft model drafts the ceiling, whatever K is."""

import functools
from typing import Any

from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import StandaloneARSpeculator


def apply() -> None:
    original = StandaloneARSpeculator.propose

    @functools.wraps(original)
    def propose(self: Any, input_batch: Any, *args: Any, **kwargs: Any) -> Any:
        ceiling, tokens = self.num_speculative_steps, kwargs.get("num_speculative_tokens")
        self.num_speculative_steps = ceiling if tokens is None else max(1, tokens)
        try:
            original(self, input_batch, *args, **kwargs)
        finally:
            self.num_speculative_steps = ceiling
        return self.draft_tokens[: input_batch.num_reqs]  # The runner blanks those past K.

    StandaloneARSpeculator.propose = propose
