"""On a CPU, vLLM packs each linear layer's weight for its kernel, and then drops the weight.

A drafter that can be swapped keeps its weights. Packing the new ones takes seconds for a draft
model, so a thread does that while the old ones serve.
"""

import copy
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from vllm.compilation import backends
from vllm.model_executor.layers import utils
from vllm.v1.worker.worker_base import WorkerBase

from ...patching.tools import replaced

_DISPATCH = "dispatch_cpu_unquantized_gemm"


class RepackingWorker(WorkerBase):  # type: ignore[misc]
    """It goes in front of `swap.worker.SwappingWorker`."""

    _staged: Mapping[Any, torch.Tensor] | None = None
    _packing: Future[list[tuple[object, str, object]]] | None = None

    def load_model(self, **options: Any) -> None:
        dispatch = getattr(utils, _DISPATCH)

        def keep_the_drafters(layer: torch.nn.Module, remove_weight: bool) -> None:
            dispatch(layer, remove_weight and backends.model_tag == "backbone")

        with replaced(utils, _DISPATCH, keep_the_drafters):
            super().load_model(**options)

    def _load_drafter(self, weights: Any, tensors: Mapping[str, torch.Tensor]) -> None:
        with replaced(utils, _DISPATCH, lambda *_, **__: None):
            super()._load_drafter(weights, tensors)

    def _stage(self, weights: Any) -> None:
        """Take the new weights out again, so that the old ones serve until `_commit`."""
        self._staged = weights.snapshot()
        weights.restore(self._saved)
        quick = getattr(self.model_runner.get_draft_model(), "quick_llama", None)
        thread = ThreadPoolExecutor(1)
        self._packing = thread.submit(_pack, weights.modules, self._staged, quick)
        thread.shutdown(wait=False)

    def _is_staging(self) -> bool:
        return self._packing is not None and not self._packing.done()

    def _commit(self, weights: Any, keep: bool) -> None:
        packing, staged, self._packing, self._staged = self._packing, self._staged, None, None
        if keep and packing is not None:
            changes = packing.result()
            weights.restore(staged)
            for owner, name, value in changes:
                setattr(owner, name, value)
            self._refresh_derived()


def _pack(
    modules: Sequence[torch.nn.Module], values: Mapping[Any, torch.Tensor], quick: Any
) -> list[tuple[object, str, object]]:
    """Returns each attribute to set. It changes nothing that a step reads."""
    changes: list[tuple[object, str, object]] = []
    for layer in modules:
        if getattr(layer, "cpu_linear", None) and not getattr(layer, "_cpu_skip_gemm_dispatch", 0):
            double = copy.copy(layer)
            weight = torch.nn.Parameter(values[layer, "weight"], requires_grad=False)
            double._parameters = layer._parameters | {"weight": weight}
            getattr(utils, _DISPATCH)(double, remove_weight=False)
            changes.append((layer, "cpu_linear", double.cpu_linear))
    if quick is not None:
        by_module = {module: value for (module, name), value in values.items() if name == "weight"}
        changes.append((quick, "weights", quick.quantize(by_module)))
    return changes
