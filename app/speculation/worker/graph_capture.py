"""Two patches that let a worker capture a CUDA graph for each width. vLLM has no hook for either.

Each imports its target only when it is applied, because a release may lack the other's.
"""

import importlib
from collections.abc import Sequence
from typing import Any

from ..config.graphs import SIZED_BY_REQUESTS

_READERS = (
    ["spec_decode.autoregressive.cudagraph_utils"]
    if SIZED_BY_REQUESTS
    else ["cudagraph_utils", "spec_decode.target_dependent_ar.cudagraph_utils"]
)


def capture_every_width() -> None:
    """vLLM reads the widths to capture from the first `max_num_seqs` rows of the batch-size table.

    If there are more widths than that, the others would run without a full graph.
    """
    from vllm.v1.spec_decode.dynamic.utils import build_dynamic_sd_schedule_lookup

    def every_row(
        num_speculative_tokens_per_batch_size: Sequence[Any],
        vllm_max_batch_size: int,
        vllm_num_speculative_tokens: int,
    ) -> Any:
        table = num_speculative_tokens_per_batch_size
        rows = max(vllm_max_batch_size, len(table))
        return build_dynamic_sd_schedule_lookup(table, rows, vllm_num_speculative_tokens)

    for name in _READERS:
        module: Any = importlib.import_module(f"vllm.v1.worker.gpu.{name}")
        module.build_dynamic_sd_schedule_lookup = every_row


def capture_mamba_below_k() -> None:
    """vLLM 0.32 to 0.36 assert that a Mamba or short-convolution layer is captured at the full K.

    So a steered engine could not capture its narrower widths. The layers' metadata and kernels take
    drafts of any length up to K, as they must in a step with no full graph.
    """
    from vllm.v1.attention.backends.mamba_attn import BaseMambaAttentionMetadataBuilder

    original = BaseMambaAttentionMetadataBuilder.build_for_cudagraph_capture

    def build_for_cudagraph_capture(self: Any, common_attn_metadata: Any) -> Any:
        batch = common_attn_metadata
        if batch.max_query_len > self.num_spec_tokens:
            return original(self, batch)
        return self.build(0, batch, num_accepted_tokens=batch.query_start_loc.diff())

    BaseMambaAttentionMetadataBuilder.build_for_cudagraph_capture = build_for_cudagraph_capture
