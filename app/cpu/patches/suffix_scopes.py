"""vLLM's `suffix` drafts from everyone's answers, so a team could find out another's by its speed.

Here each scope has one of Arctic's suffix caches, and the V1 runner sees them as one cache.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from vllm.v1.worker.gpu_model_runner import GPUModelRunner

from ...speculation.lookup.messages import RequestArgs


def apply() -> None:
    build = GPUModelRunner.__init__

    def init(self: GPUModelRunner, *args: Any, **kwargs: Any) -> None:
        def scope_of(req_id: str) -> int:
            return RequestArgs.of(self.requests[req_id].sampling_params).scope

        build(self, *args, **kwargs)
        # Only the last stage of a pipeline has a drafter.
        if (drafter := getattr(self, "drafter", None)) is not None:
            drafter.suffix_cache = ScopedTrees(drafter.suffix_cache, scope_of)

    GPUModelRunner.__init__ = init


class ScopedTrees:
    def __init__(self, whole: Any, scope_of: Callable[[str], int]) -> None:
        """`whole` is the cache that vLLM made. Its limit on requests holds for all scopes."""
        self._whole, self._scope_of = whole, scope_of
        self._caches: dict[int, Any] = {}
        # vLLM's proposer reads these two. The second has each request's scope, the oldest first.
        self._active: dict[str, tuple[int, Any]] = {}
        self.active_requests = self._active.keys()
        self.cached_requests: OrderedDict[str, int] = OrderedDict()

    def start_request(self, req_id: str, prompt: Any) -> None:
        limit = self._whole.max_cached_requests
        if 0 < limit <= len(self.cached_requests):
            self.evict_cached_response(next(iter(self.cached_requests)))
        scope = self._scope_of(req_id)
        if scope not in self._caches:
            self._caches[scope] = type(self._whole)(self._whole.max_tree_depth, limit)
        self._caches[scope].start_request(req_id, prompt)
        self._active[req_id] = scope, self._caches[scope]
        if limit:
            self.cached_requests[req_id] = scope

    def add_active_response(self, req_id: str, tokens: Any) -> None:
        self._active[req_id][1].add_active_response(req_id, tokens)

    def speculate(
        self,
        req_id: str,
        pattern: Any,
        max_spec_tokens: int,
        max_spec_factor: float,
        min_token_prob: float,
    ) -> Any:
        return self._active[req_id][1].speculate(
            req_id,
            pattern,
            max_spec_tokens=max_spec_tokens,
            max_spec_factor=max_spec_factor,
            min_token_prob=min_token_prob,
        )

    def stop_request(self, req_id: str) -> None:
        scope, cache = self._active.pop(req_id)
        cache.stop_request(req_id)
        self._drop_if_empty(scope)

    def evict_cached_response(self, req_id: str) -> None:
        scope = self.cached_requests.pop(req_id)
        self._caches[scope].evict_cached_response(req_id)
        self._drop_if_empty(scope)

    def _drop_if_empty(self, scope: int) -> None:
        """Each `cache_salt` is a scope, so there is no end to them."""
        if not (self._caches[scope].active_requests or self._caches[scope].cached_requests):
            del self._caches[scope]
