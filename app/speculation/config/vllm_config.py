"""vLLM's config for an engine whose draft width changes from step to step.

vLLM captures full graphs for the widths in `num_speculative_tokens_per_batch_size`. So that table
lists ours, and the scheduler never follows it.
"""

import argparse
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from vllm.config import VllmConfig, compilation

from ... import speculation as core
from ...patching.compat import uses_v1_runner
from ..messages import LookupSettings
from . import graphs
from .depth import at_depth

# Five times as many as a fixed K has, with vLLM's default capture sizes.
MAX_DECODE_GRAPHS = 240
# The count of entries is an estimate, so some of the all-reduce table is left free.
_MAX_ALL_REDUCE_ENTRIES = 0.9 * graphs.ALL_REDUCE_TABLE
# Each capture size is at least so many times the one before. The first that fits is used.
_SPACINGS = (1, 1.05, 1.1, 1.15, 1.2, 1.3, 1.5, 2)


class SteeredConfig(VllmConfig):  # type: ignore[misc]
    """A subclass, because every process resolves the config again and must get the same graphs."""

    @property
    def num_lookahead_tokens(self) -> int:
        """The KV slots that each request keeps for the drafter. A lookup's tokens need none."""
        config = self if uses_v1_runner(self) else at_depth(self)
        return int(VllmConfig.num_lookahead_tokens.fget(config))

    def _set_max_num_scheduled_tokens(self) -> None:
        """This limits the running requests to what fits a block drafter's pass at vLLM's K."""
        VllmConfig._set_max_num_scheduled_tokens(at_depth(self))

    def get_decode_cudagraph_query_lens(self, decode_query_len: int) -> dict[int, int]:
        """vLLM would give each width graphs only up to its row's batch size."""
        max_reqs, widest = self.scheduler_config.max_num_seqs, self.num_speculative_tokens
        table = getattr(self.speculative_config, "num_speculative_tokens_per_batch_size", None)
        if not table or decode_query_len <= widest:
            return {decode_query_len: max_reqs}
        return {decode_query_len - widest + min(row[2], widest): max_reqs for row in table}

    def get_draft_decode_cudagraph_request_sizes(self) -> list[int]:
        """vLLM would capture a full grid of request counts for each K, whatever the target has."""
        sizes: list[int] = self.compilation_config.decode_cudagraph_capture_request_sizes
        return sizes if super().get_draft_decode_cudagraph_request_sizes() else []


def steered_config(
    args: argparse.Namespace,
    create: Callable[[argparse.Namespace], VllmConfig],
    widths: Sequence[int],
    lookup: LookupSettings | None,
) -> VllmConfig:
    """`widths` rise from 0."""
    stated, active_seqs = args.compilation_config, getattr(args, "max_num_active_seqs", None)
    args, depth = copy.deepcopy(args), lookup.depth if lookup else widths[-1]
    args.speculative_config = (args.speculative_config or {}) | {
        "num_speculative_tokens": widths[-1]
    }
    if limits_seqs := lookup is not None and hasattr(args, "max_num_active_seqs"):
        args.max_num_active_seqs = 1  # Or vLLM would lower it for the widest draft, and warn.
    # The batch-size table is added after the config is built: vLLM would drop it under data
    # parallelism, and would size too many graphs for it.
    config = create(args)
    config.__class__ = SteeredConfig
    if lookup is not None:
        lookup.store(config)
    if limits_seqs:
        config.scheduler_config.max_num_active_seqs = active_seqs
        config._set_max_num_scheduled_tokens()
    table = [(row, row, width) for row, width in enumerate(reversed(widths), 1)]
    config.speculative_config.num_speculative_tokens_per_batch_size = table
    if uses_v1_runner(config):
        config._maybe_override_dynamic_sd_cudagraph_mode()
    if graphs.has_decode_graphs(config):
        _size_graphs(config, stated, widths, depth)
    scheduler = config.scheduler_config
    name = "SteeredAsyncScheduler" if scheduler.async_scheduling else "SteeredScheduler"
    scheduler.scheduler_cls = f"{core.__name__}.scheduler.{name}"
    return config


def _size_graphs(config: VllmConfig, stated: Any, widths: Sequence[int], depth: int) -> None:
    """Each width gets graphs up to as many tokens as a fixed K. `stated` are the user's options."""
    settings = config.compilation_config
    options = _by_requests if graphs.SIZED_BY_REQUESTS else _by_tokens
    for fields in options(config, stated, widths):
        settings.cudagraph_capture_sizes = settings.max_cudagraph_capture_size = None
        vars(settings).update(fields)
        config._set_cudagraph_sizes()
        counted = graphs.count_graphs(config, depth)
        if (
            len(counted.decode) <= MAX_DECODE_GRAPHS
            and graphs.all_reduce_entries(config, counted) <= _MAX_ALL_REDUCE_ENTRIES
        ):
            return


def _by_requests(config: VllmConfig, stated: Any, widths: Sequence[int]) -> Iterator[Any]:
    settings = config.compilation_config
    prefill = settings.prefill_cudagraph_capture_token_sizes
    if stated.decode_cudagraph_capture_request_sizes is not None:
        yield {}
        return
    tokens = settings.max_decode_cudagraph_capture_requests * (1 + widths[-1])
    tokens = settings.max_decode_cudagraph_capture_tokens or max([tokens, 1, *prefill])
    requests = min(config.scheduler_config.max_num_seqs, tokens)
    if stated.max_decode_cudagraph_capture_requests is not None:
        requests = min(requests, stated.max_decode_cudagraph_capture_requests)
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
        if spacing > 1 and stated.prefill_cudagraph_capture_token_sizes is None:
            yield fields | {"prefill_cudagraph_capture_token_sizes": _spaced(prefill, spacing)}


def _by_tokens(config: VllmConfig, stated: Any, widths: Sequence[int]) -> Iterator[Any]:
    sizes = config.compilation_config.cudagraph_capture_sizes
    if stated.cudagraph_capture_sizes is not None:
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
