"""vLLM's `suffix` drafts from everyone's answers, so a team could find out another's by its speed.

With this, a request drafts only from the answers of its own scope. This is for the V1 runner.
"""

from typing import Any

from vllm.v1.worker.gpu_model_runner import GPUModelRunner

from ...speculation import messages as wire
from .suffix_trees import ScopedTrees


def apply() -> None:
    build = GPUModelRunner.__init__

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        def scope_of(req_id: str) -> int:
            return wire.suffix_scope(self.requests[req_id].sampling_params)

        build(self, *args, **kwargs)
        # Only the last stage of a pipeline has a drafter.
        if (drafter := getattr(self, "drafter", None)) is not None:
            drafter.suffix_cache = ScopedTrees(drafter.suffix_cache, scope_of)

    GPUModelRunner.__init__ = init
