"""The steered scheduler on a CPU or with the V1 runner, where the drafts pass through it."""

from typing import Any

from vllm.v1.outputs import DraftTokenIds

from ..patching.compat import uses_v1_runner
from ..speculation.messages import DraftOrder
from ..speculation.scheduler import SteeredScheduler
from .controllers import FilteringController, SkippingController
from .draft_model.skipping import backfills


class CpuScheduler(SteeredScheduler):
    _controller: FilteringController | None

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._v1 = uses_v1_runner(self.vllm_config)
        # vLLM's V1 suffix proposer asserts that K is `num_speculative_tokens`. So it is always
        # asked for that many, and its drafts are cut in `update_draft_token_ids`.
        self._drafts_in_full = self._v1 and self.vllm_config.speculative_config.method == "suffix"

    def update_draft_token_ids(self, draft_token_ids: DraftTokenIds) -> None:
        """vLLM never calls this under async scheduling."""
        drafts, limit = draft_token_ids.draft_token_ids, self._order.num_tokens
        if self._v1 and self._warm_up_width is not None:
            # Pad to the width, because n-gram may find too little and the lookup has not started.
            limit = self._warm_up_width
            drafts = [[*draft, *[0] * limit] for draft in drafts]
        # Suffix drafts are longer than K. So are the zeros that V1 gives past a drafter's context.
        if max(map(len, drafts), default=0) > limit:
            draft_token_ids.draft_token_ids = [draft[:limit] for draft in drafts]
        if self._controller is not None:  # This comes before vLLM checks them against the grammar.
            self._controller.edit_drafts(draft_token_ids)
        super().update_draft_token_ids(draft_token_ids)

    def _make_controller(self) -> FilteringController:
        return (SkippingController if backfills(self.vllm_config) else FilteringController)(self)

    def _num_tokens_to_ask(self) -> int:
        return self.num_spec_tokens if self._drafts_in_full else self._order.num_tokens

    def _warm_up_order(self, width: int) -> DraftOrder:
        return DraftOrder(min(width, self._max_k)) if self._v1 else super()._warm_up_order(width)
