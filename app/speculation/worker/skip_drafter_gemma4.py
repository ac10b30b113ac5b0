"""At K=0, the V2 runner of vLLM 0.32 to 0.36 runs Gemma 4's assistant, which keeps no cache."""

import functools
from typing import Any

from vllm.v1.worker.gpu.spec_decode.gemma4.speculator import Gemma4Speculator


def apply() -> None:
    original = Gemma4Speculator.propose

    @functools.wraps(original)
    def propose(self: Any, input_batch: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("num_speculative_tokens") == 0 and not kwargs.get("dummy_run"):
            return self.draft_tokens[: input_batch.num_reqs]  # The runner blanks them.
        return original(self, input_batch, *args, **kwargs)

    Gemma4Speculator.propose = propose
