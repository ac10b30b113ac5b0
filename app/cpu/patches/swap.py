"""On a CPU, vLLM packs each linear layer's weight for its kernel, and then drops the weight.

A drafter that can be swapped keeps its weights, and is packed again after each change.
"""

from collections.abc import Mapping
from typing import Any

import torch
from vllm.compilation import backends
from vllm.model_executor.layers import utils
from vllm.v1.worker.worker_base import WorkerBase

from ...patching.tools import replaced

_DISPATCH = "dispatch_cpu_unquantized_gemm"


class RepackingWorker(WorkerBase):  # type: ignore[misc]
    """It goes in front of `swap.worker.SwappingWorker`."""

    def load_model(self, **options: Any) -> None:
        dispatch = getattr(utils, _DISPATCH)

        def keep_the_drafters(layer: torch.nn.Module, remove_weight: bool) -> None:
            dispatch(layer, remove_weight and backends.model_tag == "backbone")

        with replaced(utils, _DISPATCH, keep_the_drafters):
            super().load_model(**options)

    def _load_drafter(self, weights: Any, tensors: Mapping[str, torch.Tensor]) -> None:
        with replaced(utils, _DISPATCH, lambda *_, **__: None):
            super()._load_drafter(weights, tensors)

    def _refresh_derived(self, weights: Any) -> None:
        super()._refresh_derived(weights)
        layers = [
            layer
            for layer in weights.modules
            if getattr(layer, "cpu_linear", None)
            and not getattr(layer, "_cpu_skip_gemm_dispatch", False)
        ]
        for layer in layers:
            getattr(utils, _DISPATCH)(layer, remove_weight=False)
        if quick := getattr(self.model_runner.get_draft_model(), "quick_llama", None):
            quick.quantize({layer: layer.weight.detach() for layer in layers})
