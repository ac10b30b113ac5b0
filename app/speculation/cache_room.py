"""Fit a step's drafts into the free KV cache, so that no request is preempted for a draft.

vLLM allocates each request's draft tokens, and then lookahead slots for the drafter's longest
draft, whatever K is. If that does not fit, it preempts a request, whose work is then done again.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence

import numpy as np
from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from ..patching.compat import RELEASE, uses_v1_runner
from .settings import HookSettings, LookupSettings, SteeringSettings


class CacheRoom:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, config = scheduler, scheduler.vllm_config
        self._pool = scheduler.kv_cache_manager.block_pool
        self._groups = scheduler.kv_cache_manager.coordinator.single_type_managers
        self._k_values, lookup = (
            SteeringSettings.required(config).k_values,
            LookupSettings.of(config),
        )
        self._widths = lookup.widths if lookup else self._k_values
        self._max_lookahead: int = config.num_lookahead_tokens
        self._min_lookahead = _lookahead_at_k_0(config)
        # The most blocks that a decoding request can take in a step, and that prefill can.
        self._decode_blocks = self._blocks(1 + self._widths[-1] + self._max_lookahead)
        self._prefill_blocks = self._blocks(scheduler.max_num_scheduled_tokens)

    def fit(self, wanted_k: int) -> int:
        """Cut the drafts and set the lookahead. Returns the highest K that the step may draft."""
        scheduler, max_k = self._scheduler, self._k_values[-1]
        scheduler.num_lookahead_tokens = self._max_lookahead
        running, free = scheduler.running, self._pool.get_num_free_blocks()
        # There is plenty if the widest drafts leave enough for the step after this one.
        spare = free - self._decode_blocks * len(running)
        if spare >= self._decode_blocks * len(running) + self._prefill_blocks:
            return max_k
        needed = self._new_blocks(running)
        if needed(self._widths[-1], self._max_lookahead) < spare:
            return max_k

        # These drafts have been paid for, so they come before the next. With async scheduling, the
        # next step is allocated before this one's rejections are known, which takes one more slot.
        width = _largest(self._widths, free, lambda w: needed(w, self._lookahead(0) + 1))
        for request in running:
            if len(request.spec_token_ids) > width:
                request.spec_token_ids = request.spec_token_ids[:width]
        # One token is kept possible even at K=0, for the single steps that sample acceptance.
        highest = max(wanted_k, 1)
        k_values = [*(k for k in self._k_values if k < highest), highest]
        k = _largest(k_values, free, lambda k: needed(width, self._lookahead(k)))
        scheduler.num_lookahead_tokens = self._lookahead(k)
        return max_k if self._min_lookahead == self._max_lookahead else k

    def _lookahead(self, k: int) -> int:
        return min(max(k, self._min_lookahead), self._max_lookahead)

    def _blocks(self, num_tokens: int) -> int:
        return sum(cdiv(num_tokens, group.block_size) for group in self._groups)

    def _new_blocks(self, running: Sequence[Request]) -> Callable[[int, int], int]:
        """Gives the blocks that the running requests need, from a width and a lookahead."""
        computed = _array([r.num_computed_tokens for r in running])
        known = _array([r.num_tokens + r.num_output_placeholders for r in running])
        drafted = _array([len(r.spec_token_ids) for r in running])
        known = np.minimum(known, computed + self._scheduler.max_num_scheduled_tokens)
        sizes = np.array([[group.block_size] for group in self._groups])
        req_ids = [r.request_id for r in running]
        listed = [_array([len(g.req_to_blocks[one]) for one in req_ids]) for g in self._groups]
        # A group that keeps only a state or a window lists fewer blocks than the tokens fill.
        held = np.maximum(listed, cdiv(computed, sizes))
        total_held, limit = int(held.sum()), self._scheduler.max_model_len

        def needed(width: int, lookahead: int) -> int:
            tokens = np.minimum(known + np.minimum(drafted, width) + lookahead, limit)
            return int(np.maximum(cdiv(tokens, sizes), held).sum()) - total_held

        return needed


def _array(values: Sequence[int]) -> np.ndarray:
    return np.fromiter(values, np.int64, len(values))


def _largest(rising: Sequence[int], free: int, blocks: Callable[[int], int]) -> int:
    """The largest value whose blocks are free, or else 0."""
    fitting = bisect_right(rising, free, key=blocks)
    return rising[fitting - 1] if fitting else 0


def _lookahead_at_k_0(config: VllmConfig) -> int:
    """A drafter that makes one pass for each token writes at most K slots past the step's tokens.

    Any other keeps all of vLLM's lookahead, since a write past it would land in another's block.
    """
    speculative, whole = config.speculative_config, int(config.num_lookahead_tokens)
    if speculative.parallel_drafting or speculative.use_multi_module_mtp():
        return whole
    if speculative.method == "draft_model":
        needs_patch = RELEASE.has_v1_runner and not uses_v1_runner(config)
        is_patched = "draft_model_k" in HookSettings.required(config).worker_patches
        # Its first pass also reads the step's new token, even at K=0.
        return whole if needs_patch and not is_patched else 1
    return 0 if speculative.method in ("eagle", "eagle3", "mtp") else whole
