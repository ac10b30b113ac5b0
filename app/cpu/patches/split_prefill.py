"""On a CPU, the V1 runner dies of a seeded request whose prefill takes more than one step.

It samples a token in each of those steps, discards it, and rewinds the request's generator by an
offset that only a GPU's generator has. Here the generator is set aside in such a step, so nothing
is drawn from it and there is nothing to rewind.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from vllm.v1.worker.gpu_model_runner import GPUModelRunner


def apply() -> None:
    for name in ("_sample", "_bookkeeping_sync"):
        setattr(GPUModelRunner, name, _without_prefills_generators(getattr(GPUModelRunner, name)))


def _without_prefills_generators(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def wrapper(self: GPUModelRunner, *args: Any, **kwargs: Any) -> Any:
        # The sampling metadata holds this same dictionary.
        generators, discarded = self.input_batch.generators, self.discard_request_mask.np
        aside = {row: generators.pop(row) for row in list(generators) if discarded[row]}
        try:
            return method(self, *args, **kwargs)
        finally:
            generators.update(aside)

    return wrapper
