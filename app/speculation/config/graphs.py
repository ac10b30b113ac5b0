"""How many CUDA graphs vLLM will capture for a config, and whether they fit the all-reduce table.

These are upper bounds. A worker captures fewer if its attention backend has no full graphs.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm.config import CUDAGraphMode, ModelConfig, VllmConfig, compilation

logger = logging.getLogger(__name__)

# From 0.34, decode graphs are sized in requests, apart from prefill graphs. Before, both share
# one list of token counts.
SIZED_BY_REQUESTS = hasattr(compilation, "decode_cudagraph_capture_shapes")

# vLLM's custom all-reduce takes inputs under 8 MiB, and registers each one of each graph in a table
# of this size. The start fails when the table is full.
ALL_REDUCE_TABLE = 65536
_ALL_REDUCE_BYTES = 8 << 20

_AUTOREGRESSIVE = ("eagle", "eagle3", "mtp", "draft_model")


@dataclass(frozen=True)
class Graphs:
    """Each graph is given by its tokens."""

    # The target's, for batches with a prefill or with drafts of several lengths.
    mixed: Sequence[int] = ()
    # The target's full graphs, for batches in which every request verifies as many tokens.
    decode: Sequence[int] = ()
    # The drafter's: a graph's tokens, and the passes that it holds.
    drafter: Sequence[tuple[int, int]] = ()
    # vLLM captures the target's again for each number of active LoRA adapters that it tells apart.
    copies: int = 1

    @property
    def total(self) -> int:
        return self.copies * (len(self.mixed) + len(self.decode)) + len(self.drafter)

    @property
    def max_tokens(self) -> int | None:
        """A larger step of the target has no graph. None if no step has one."""
        return max([*self.mixed, *self.decode], default=None)

    def __str__(self) -> str:
        if not self.total:
            return "none"
        drafter = f", {len(self.drafter)} the drafter's" if self.drafter else ""
        decode = self.copies * len(self.decode)
        return f"up to {self.total} ({decode} for the target's decode steps{drafter})"


def count_graphs(config: VllmConfig, max_k: int | None = None) -> Graphs:
    """`max_k` is the most tokens that the drafter makes, where a lookup drafts wider."""
    settings = config.compilation_config
    mode = settings.cudagraph_mode
    if mode == CUDAGraphMode.NONE or not settings.cudagraph_capture_sizes:
        return Graphs()
    sizes = settings.cudagraph_capture_sizes
    if SIZED_BY_REQUESTS:
        sizes = settings.prefill_cudagraph_capture_token_sizes
    mixed = sizes if mode.mixed_mode() != CUDAGraphMode.NONE else []
    decode = _target_decode(config)
    drafter = _drafter(config, [*mixed, *decode], max_k or config.num_speculative_tokens)
    return Graphs(mixed, decode, drafter, _lora_cases(config))


def all_reduce_entries(config: VllmConfig, graphs: Graphs) -> int:
    parallel, target = config.parallel_config, config.model_config
    if parallel.tensor_parallel_size == 1 or parallel.disable_custom_all_reduce:
        return 0
    # To measure their memory, vLLM first captures all but the target's decode graphs once more.
    targets = [(tokens, 1) for tokens in [*graphs.mixed, *graphs.mixed, *graphs.decode]]
    entries = graphs.copies * _all_reduces(target, targets) // int(parallel.pipeline_parallel_size)
    if graphs.drafter:
        entries += 2 * _all_reduces(config.speculative_config.draft_model_config, graphs.drafter)
    return entries


def announce(config: VllmConfig, graphs: Graphs) -> None:
    if graphs.total:
        logger.info("CUDA graphs to capture: %s.", graphs)
    if (entries := all_reduce_entries(config, graphs)) > ALL_REDUCE_TABLE:
        logger.warning(
            "These graphs need about %d entries in vLLM's all-reduce table, which holds %d, so "
            "the start may fail after the capture. Give fewer capture sizes in "
            "--compilation-config, or pass --disable-custom-all-reduce.",
            entries,
            ALL_REDUCE_TABLE,
        )


def has_decode_graphs(config: VllmConfig) -> bool:
    mode = config.compilation_config.cudagraph_mode
    return bool(mode.separate_routine() and mode.decode_mode() == CUDAGraphMode.FULL)


def _all_reduces(model: ModelConfig, graphs: Sequence[tuple[int, int]]) -> int:
    limit = _ALL_REDUCE_BYTES / (model.get_hidden_size() * model.dtype.itemsize)
    # A pass has one for the embedding, and one for each layer's attention and MLP.
    each = 1 + 2 * int(model.get_total_num_hidden_layers())
    return each * sum(passes for tokens, passes in graphs if tokens < limit)


def _target_decode(config: VllmConfig) -> list[int]:
    query_len = config.uniform_decode_query_len
    if not has_decode_graphs(config):
        return []
    if getattr(config.speculative_config, "enable_adaptive_verification", False):
        if SIZED_BY_REQUESTS:
            return list(config.get_varlen_decode_cudagraph_token_sizes(query_len))
        return list(config.compilation_config.cudagraph_capture_sizes)
    if SIZED_BY_REQUESTS:
        return _uniform(config, config.get_decode_cudagraph_query_lens(query_len))
    max_reqs = config.scheduler_config.max_num_seqs
    return _uniform(config, {1 + width: max_reqs for width in _widths(config)})


def _drafter(config: VllmConfig, targets: list[int], max_k: int) -> list[tuple[int, int]]:
    speculative, max_reqs = config.speculative_config, config.scheduler_config.max_num_seqs
    if speculative is None or speculative.draft_model_config in (None, config.model_config):
        return []
    if speculative.method not in _AUTOREGRESSIVE:
        return [(tokens, 1) for tokens in _uniform(config, {1 + max_k: max_reqs})]
    # Its first pass has the target's shapes, and its later passes are one graph for each K.
    sizes = config.get_draft_decode_cudagraph_request_sizes() if SIZED_BY_REQUESTS else None
    k_values = {min(width, max_k) for width in _widths(config)} - {0, 1}
    later = [(tokens, k - 1) for k in k_values for tokens in _uniform(config, {1: max_reqs}, sizes)]
    return [*((tokens, 1) for tokens in targets), *later]


def _uniform(config: VllmConfig, query_lens: dict[int, int], sizes: Any = None) -> list[int]:
    """The full graphs for each query length, up to the requests that it maps to."""
    settings = config.compilation_config
    if not has_decode_graphs(config):
        return []
    if SIZED_BY_REQUESTS:
        shapes = compilation.decode_cudagraph_capture_shapes(
            settings.decode_cudagraph_capture_request_sizes if sizes is None else sizes,
            query_lens,
            compilation.decode_cudagraph_capture_max_tokens(settings),
        )
        return [requests * length for requests, length in shapes]
    return [
        requests * length
        for length, max_reqs in query_lens.items()
        for requests in {-(-size // length) for size in settings.cudagraph_capture_sizes}
        if requests <= max_reqs and requests * length <= settings.max_cudagraph_capture_size
    ]


def _widths(config: VllmConfig) -> set[int]:
    table = getattr(config.speculative_config, "num_speculative_tokens_per_batch_size", None)
    return {row[2] for row in table} if table else {config.num_speculative_tokens}


def _lora_cases(config: VllmConfig) -> int:
    if (lora := config.lora_config) is None:
        return 1
    from vllm.lora.utils import get_captured_lora_counts  # Its import takes seconds.

    apart = config.compilation_config.cudagraph_specialize_lora and lora.specialize_active_lora
    return 1 + len(get_captured_lora_counts(lora.max_loras, apart))
