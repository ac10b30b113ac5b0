"""The V1 runner overshoots `thinking_token_budget` if the block opens or ends inside a draft.

Here vLLM's own rule sees one token at a time, as it does with no drafter. A draft's tokens go to a
copy of the request's state, since they may be rejected.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from vllm.v1.sample import thinking_budget_state

_Holder = thinking_budget_state.ThinkingBudgetStateHolder
# A key of the state: how many of the output's tokens it has taken in.
_SEEN = "draftgate_seen"
_FORCED_LOGIT = 1e9


class _TokenByToken(_Holder):  # type: ignore[misc,valid-type]
    def update_state(
        self, outputs: list[list[int]], drafts: list[list[int]] | None, repeat_indices: Any = None
    ) -> None:
        # By request and position of its draft: the token that must come there, if any.
        self._forced: dict[int, list[int | None]] = {}
        for request, state in self._state.items():
            output = outputs[request]
            for length in range(state.get(_SEEN, len(output) - 1) + 1, len(output) + 1):
                self._take_in(state, output[:length])
            ahead, draft = dict(state), drafts[request] if drafts else []
            forced = self._forced[request] = [self._next(state)]
            for length in range(1, len(draft) + 1):
                self._take_in(ahead, output + draft[:length])
                forced.append(self._next(ahead))

    def apply_to_logits(
        self, logits: torch.Tensor, predict_bonus_token: bool, spec_token_ids: Any
    ) -> torch.Tensor:
        """The rows are either each request's last position, or all positions before those."""
        if not len(logits):
            return logits
        starts = list(accumulate(map(len, spec_token_ids or ()), initial=0))
        for request, forced in self._forced.items():
            if predict_bonus_token or not starts[-1]:
                rows = [(request, forced[-1])]
            else:
                rows = list(enumerate(forced[:-1], starts[request]))
            for row, token in rows:
                if token is not None:
                    logits[row, token] = _FORCED_LOGIT
        return logits

    @staticmethod
    def _find_last_sequence_index(target_list: list[int], token_ids: Sequence[int]) -> int:
        """vLLM's search is a Python loop over the whole output, and mostly finds nothing."""
        if not all(token in target_list for token in token_ids):
            return -1
        return int(_Holder._find_last_sequence_index(target_list, token_ids))

    def _take_in(self, state: dict[str, Any], output: list[int]) -> None:
        state.update({"output_tok_ids": output, "force_index": [], _SEEN: len(output)})
        self._update_think_state(state)

    def _next(self, state: dict[str, Any]) -> int | None:
        marker = self.think_end_token_ids[state["end_count"] :]
        return int(marker[0]) if state["in_end"] and state["force_index"] and marker else None


def apply() -> None:
    thinking_budget_state.ThinkingBudgetStateHolder = _TokenByToken
