"""vLLM's config for an engine whose draft width changes from step to step.

vLLM captures full graphs for the widths in `num_speculative_tokens_per_batch_size`. So that table
lists ours, and the scheduler never follows it.
"""

import argparse
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from vllm.config import CompilationConfig, VllmConfig, compilation
from vllm.engine import arg_utils

from ...patching.tools import replaced
from ..settings import LookupSettings, SteeringSettings
from . import graphs

# This is five times as many graphs as a fixed K has with vLLM's default capture sizes.
MAX_DECODE_GRAPHS = 240
# The count of entries is an estimate, so some of the all-reduce table is left free.
_MAX_ALL_REDUCE_ENTRIES = 0.9 * graphs.ALL_REDUCE_TABLE
# If there are too many graphs, the capture sizes are thinned out until each is at least this
# factor above the one before. The smallest factor that is enough is used.
_SPACINGS = (1, 1.05, 1.1, 1.15, 1.2, 1.3, 1.5, 2)


class SteeredConfig(VllmConfig):  # type: ignore[misc]
    """A subclass, because every process resolves the config again and must get the same graphs."""

    def declare_widths(self, widths: Sequence[int]) -> None:
        table = [(row, row, width) for row, width in enumerate(reversed(widths), 1)]
        self.speculative_config.num_speculative_tokens_per_batch_size = table

    @property
    def num_lookahead_tokens(self) -> int:
        """The KV slots that each request keeps for the drafter. A lookup's tokens need none."""
        return int(VllmConfig.num_lookahead_tokens.fget(for_the_drafter(self)))

    def _set_max_num_scheduled_tokens(self) -> None:
        """vLLM would size a block drafter's pass for the max width, and run fewer requests."""
        VllmConfig._set_max_num_scheduled_tokens(for_the_drafter(self))

    def get_decode_cudagraph_query_lens(self, decode_query_len: int) -> dict[int, int]:
        """vLLM would give each width graphs only up to its row's batch size."""
        max_reqs, max_width = self.scheduler_config.max_num_seqs, self.num_speculative_tokens
        table = getattr(self.speculative_config, "num_speculative_tokens_per_batch_size", None)
        if not table or decode_query_len <= max_width:
            return {decode_query_len: max_reqs}
        return {decode_query_len - max_width + min(row[2], max_width): max_reqs for row in table}

    def get_draft_decode_cudagraph_request_sizes(self) -> list[int]:
        """vLLM would capture a full grid of request counts for each K, whatever the target has."""
        sizes: list[int] = self.compilation_config.decode_cudagraph_capture_request_sizes
        return sizes if super().get_draft_decode_cudagraph_request_sizes() else []


def for_the_drafter(config: VllmConfig) -> VllmConfig:
    """A shallow copy of the config, for code that sizes something of the drafter's by K.

    With the lookup, vLLM's `num_speculative_tokens` is the max width. In the copy it is the
    drafter's own max K, and vLLM cuts the batch-size table's rows to that as it reads them.
    """
    if (lookup := LookupSettings.of(config)) is None:
        return config
    narrow = copy.copy(config)
    narrow.speculative_config = copy.copy(config.speculative_config)
    narrow.speculative_config.num_speculative_tokens = lookup.max_k
    return narrow


def steered_config(
    args: argparse.Namespace,
    create: Callable[[argparse.Namespace], VllmConfig],
    config_class: type[SteeredConfig],
    steering: SteeringSettings,
    lookup: LookupSettings | None,
) -> VllmConfig:
    widths = lookup.widths if lookup else steering.k_values
    given, args = args.compilation_config, copy.deepcopy(args)
    args.speculative_config = (args.speculative_config or {}) | {
        "num_speculative_tokens": widths[-1]
    }
    steering.store(args)
    if lookup is not None:
        lookup.store(args)
    with replaced(arg_utils, "VllmConfig", config_class):  # vLLM has no hook for this class.
        config = create(args)
    assert isinstance(config, SteeredConfig)
    # The widths are declared only now, because vLLM would drop the table under data parallelism,
    # and would size too many graphs for it.
    config.declare_widths(widths)
    if graphs.has_decode_graphs(config):
        _size_graphs(config, given, widths, steering.k_values[-1])
    return config


def _size_graphs(
    config: VllmConfig, given: CompilationConfig, widths: Sequence[int], max_k: int
) -> None:
    """Give each width graphs up to the size that a fixed K has. `given` are the user's options."""
    settings = config.compilation_config
    options = _by_requests if graphs.SIZED_BY_REQUESTS else _by_tokens
    for fields in options(config, given, widths):
        settings.cudagraph_capture_sizes = settings.max_cudagraph_capture_size = None
        vars(settings).update(fields)
        config._set_cudagraph_sizes()
        counted = graphs.count_graphs(config, max_k)
        if (
            len(counted.decode) <= MAX_DECODE_GRAPHS
            and graphs.all_reduce_entries(config, counted) <= _MAX_ALL_REDUCE_ENTRIES
        ):
            return


def _by_requests(
    config: VllmConfig, given: CompilationConfig, widths: Sequence[int]
) -> Iterator[Any]:
    settings = config.compilation_config
    prefill = settings.prefill_cudagraph_capture_token_sizes
    if given.decode_cudagraph_capture_request_sizes is not None:
        yield {}
        return
    tokens = settings.max_decode_cudagraph_capture_requests * (1 + widths[-1])
    tokens = settings.max_decode_cudagraph_capture_tokens or max([tokens, 1, *prefill])
    requests = min(config.scheduler_config.max_num_seqs, tokens)
    if given.max_decode_cudagraph_capture_requests is not None:
        requests = min(requests, given.max_decode_cudagraph_capture_requests)
    for spacing in _SPACINGS:
        fields = {
            "decode_cudagraph_capture_request_sizes": _spaced(
                compilation.decode_cudagraph_capture_grid(requests), spacing
            ),
            "max_decode_cudagraph_capture_requests": None,
            "max_decode_cudagraph_capture_tokens": tokens,
        }
        yield fields
        # With many LoRA variants, the prefill graphs alone can fill most of the all-reduce table.
        if spacing > 1 and given.prefill_cudagraph_capture_token_sizes is None:
            yield fields | {"prefill_cudagraph_capture_token_sizes": _spaced(prefill, spacing)}


def _by_tokens(
    config: VllmConfig, given: CompilationConfig, widths: Sequence[int]
) -> Iterator[Any]:
    sizes = config.compilation_config.cudagraph_capture_sizes
    if given.cudagraph_capture_sizes is not None:
        yield {"cudagraph_capture_sizes": sizes}
        return
    # vLLM rounds a size up to whole requests, and drops it if that is past a limit.
    max_reqs = config.scheduler_config.max_num_seqs
    largest = {min(max_reqs, sizes[-1] // (1 + width)) * (1 + width) for width in widths} - {0}
    for spacing in _SPACINGS:
        yield {"cudagraph_capture_sizes": sorted({*_spaced(sizes, spacing), *largest})}


def _spaced(sizes: Sequence[int], spacing: float) -> list[int]:
    """The largest size is always kept."""
    kept: list[int] = []
    for size in reversed(sizes):
        if not kept or size * spacing <= kept[-1]:
            kept.append(size)
    return kept[::-1]
