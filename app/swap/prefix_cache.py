"""Renew the prefix cache's hot blocks after a swap.

A cached block also holds the drafter's keys and values, which the old weights computed. That
costs acceptance, and a system prompt's blocks are never evicted. So after a swap, one request for
each common beginning computes its prompt again, and its blocks take the place of the old ones.
"""

from collections.abc import Sequence
from typing import Any

from vllm.v1.core.sched.interface import SchedulerInterface
from vllm.v1.request import Request

from ..request_context import Team

# A beginning that is hot will be among the first few that arrive.
_BEGINNINGS, _BEGINNING_TOKENS = 32, 128


class StalePrefixes:
    """This is in the API process."""

    def __init__(self) -> None:
        self._renewed: set[int] | None = None

    def note_swap(self) -> None:
        self._renewed = set()

    def should_recompute(self, team: Team, prompt: Sequence[int]) -> bool:
        if self._renewed is None or len(self._renewed) >= _BEGINNINGS:
            return False
        beginning = hash((team, *prompt[:_BEGINNING_TOKENS]))
        is_new = beginning not in self._renewed
        self._renewed.add(beginning)
        return is_new


class RenewingScheduler(SchedulerInterface):
    """vLLM keeps both copies of a block that was computed twice, and goes on reading the older."""

    kv_cache_manager: Any

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        params = request.sampling_params
        # A user's own scheduler may have no such manager.
        if params and params.skip_reading_prefix_cache and hasattr(self, "kv_cache_manager"):
            pool = self.kv_cache_manager.block_pool
            find = pool.cached_block_hash_to_block.get_one_block
            groups = self.kv_cache_manager.get_blocks(request.request_id).blocks
            for block in (one for group in groups for one in group if one.block_hash):
                if (older := find(block.block_hash)) is not None and older is not block:
                    pool.evict_blocks({older.block_id})
        return super()._free_request(request, *args, **kwargs)  # type: ignore[misc]
