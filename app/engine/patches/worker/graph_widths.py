"""vLLM reads the widths to capture from the first `max_num_seqs` rows of the batch-size table.

With fewer places than widths, the other widths would run without a full graph.
"""

import importlib
from collections.abc import Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.spec_decode.dynamic.utils import build_dynamic_sd_schedule_lookup

from ...config.graphs import SIZED_BY_REQUESTS, has_decode_graphs

_READERS = (
    ["spec_decode.autoregressive.cudagraph_utils"]
    if SIZED_BY_REQUESTS
    else ["cudagraph_utils", "spec_decode.target_dependent_ar.cudagraph_utils"]
)


def is_needed(config: VllmConfig) -> bool:
    table = config.speculative_config.num_speculative_tokens_per_batch_size
    return has_decode_graphs(config) and len(table) > config.scheduler_config.max_num_seqs


def apply() -> None:
    for name in _READERS:
        module: Any = importlib.import_module(f"vllm.v1.worker.gpu.{name}")
        module.build_dynamic_sd_schedule_lookup = _every_row


def _every_row(
    num_speculative_tokens_per_batch_size: Sequence[Any],
    vllm_max_batch_size: int,
    vllm_num_speculative_tokens: int,
) -> Any:
    table = num_speculative_tokens_per_batch_size
    rows = max(vllm_max_batch_size, len(table))
    return build_dynamic_sd_schedule_lookup(table, rows, vllm_num_speculative_tokens)
