"""vLLM reads the widths to capture from the first `max_num_seqs` rows of the batch-size table.

If there are more widths than that, the others would run without a full graph.
"""

import importlib
from collections.abc import Sequence
from typing import Any

from vllm.config import VllmConfig

from ..config.graphs import SIZED_BY_REQUESTS, has_decode_graphs

_READERS = (
    ["spec_decode.autoregressive.cudagraph_utils"]
    if SIZED_BY_REQUESTS
    else ["cudagraph_utils", "spec_decode.target_dependent_ar.cudagraph_utils"]
)


def is_needed(config: VllmConfig) -> bool:
    table = config.speculative_config.num_speculative_tokens_per_batch_size
    return has_decode_graphs(config) and len(table) > config.scheduler_config.max_num_seqs


def apply() -> None:
    # Not at the top: `selection` imports this module even if vLLM lacks the function.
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
