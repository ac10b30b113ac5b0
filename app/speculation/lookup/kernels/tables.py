"""The lookup's buffers on the device, and the launches of its kernels. None waits for the GPU."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton

from ..draft import PREDICTION
from ..messages import MAX_PREDICTION_TOKENS
from ..records import record_size
from ..texts import SEPARATOR, SHARED_SLOTS, SHARED_TOKENS, SLOTS
from .indexing import BLOCK, STATE_SIZE, index_requests, share_answer
from .kernel import NO_TEXT, merge_drafts

# This gives enough threads to hold the comparison of all candidates in registers.
MERGE_WARPS = 8


class NewRequest(NamedTuple):
    """A request that has just been given `req_index`, its row in the runner's request states."""

    req_index: int
    # These three are lengths. The prefill is longer than the prompt if the request was preempted
    # and comes back with its output. The limit is the prompt plus `max_tokens`.
    prompt: int
    prefill: int
    limit: int
    prediction: Sequence[int] = ()
    scope: int = 0


class Ring(NamedTuple):
    """How many tokens of shared answers are kept, and their index's size, as powers of two."""

    size: int = SHARED_TOKENS
    slots: int = SHARED_SLOTS


NO_RING = Ring(1, 1)


class Tables:
    def __init__(
        self,
        histories: torch.Tensor,
        lengths: torch.Tensor,
        vocab_size: int,
        width: int,
        ring: Ring,
    ) -> None:
        """`histories` and `lengths` belong to the runner, which keeps them up to date."""
        self._histories, self._lengths = histories, lengths
        self._width, self._ring_shape = width, ring
        self._device = lengths.device
        max_reqs, self._history_size = histories.shape
        self._prediction_size = min(MAX_PREDICTION_TOKENS, self._history_size)
        self._states = self._filled(0, torch.int64, max_reqs, STATE_SIZE.value)
        self._predictions = self._filled(0, torch.int32, max_reqs, self._prediction_size)
        self._indexes = self._filled(0, torch.int32, max_reqs, 2, SLOTS)
        self._records = self._filled(0, torch.int32, max_reqs, record_size(width))
        self._ring = (
            self._filled(SEPARATOR, torch.int32, ring.size),
            self._filled(0, torch.int64, ring.size),
            self._filled(0, torch.int64, ring.slots),
            self._filled(1, torch.int64, 1),
        )
        self._fixed_arguments = (
            *(self._records, self._states, histories, lengths, self._predictions, self._indexes),
            *self._ring,
            *(self._history_size, self._prediction_size, *ring),
            *(vocab_size, width, triton.next_power_of_2(width)),
        )
        # Triton takes longer to find a compiled kernel than to launch it, so it is kept here. One
        # serves every step, because it is not specialised on any argument that changes. Under
        # Triton's interpreter this stays None.
        self._compiled_merge: Any = None

    def warm_up(self) -> None:
        """Compile every kernel, on an empty request. Call it before the first real one."""
        self.add([NewRequest(0, 0, 0, 0)])
        self.share(0)
        drafts = self._filled(0, torch.int64, 1, self._width)
        for _ in range(2):  # The second launch is of the compiled kernel, as in serving.
            self.merge(self._filled(0, torch.int64, 1), drafts[:, :0], (0, 0, 0), drafts)

    def add(self, new_reqs: Sequence[NewRequest]) -> None:
        states, longest = [], 1
        for new in new_reqs:
            prediction = new.prediction[: self._prediction_size]
            if prediction:
                row = self._predictions[new.req_index, : len(prediction)]
                row.copy_(self._pinned(prediction, torch.int32), non_blocking=True)
            limit = min(new.limit, self._history_size)
            # These are the columns of the state, from `PROMPT` to `PREDICTION_ANCHOR`.
            fixed = [new.prompt, new.prefill, len(prediction), limit, new.scope]
            cursor = [PREDICTION if prediction else NO_TEXT.value, 0, 0]
            states.append([*fixed, new.prompt, *cursor, 0, 0])
            longest = max(longest, new.prefill, len(prediction))
        req_indices = self._uploaded([new.req_index for new in new_reqs])
        self._states.index_copy_(0, req_indices, self._uploaded(states))
        self._indexes.index_fill_(0, req_indices, 0)
        index_requests[triton.cdiv(longest, BLOCK.value), len(new_reqs)](
            req_indices,
            self._states,
            self._histories,
            self._predictions,
            self._indexes,
            self._history_size,
            self._prediction_size,
        )

    def share(self, req_index: int) -> None:
        """Put a finished request's answer in the ring."""
        share_answer[(1,)](
            req_index,
            self._states,
            self._histories,
            self._lengths,
            *self._ring,
            self._history_size,
            *self._ring_shape,
        )

    def merge(
        self,
        req_indices: torch.Tensor,
        models: torch.Tensor,
        override_lengths: Sequence[int],
        drafts: torch.Tensor,
    ) -> torch.Tensor:
        """Fill `drafts`, and start to copy the records to the host.

        The records are on the host once any later event on this stream has passed.
        """
        rows, k = models.shape
        models = models.to(torch.int64)
        arguments = (
            req_indices.to(torch.int64),
            models,
            models.stride(0),
            k,
            *override_lengths,
            drafts,
            *self._fixed_arguments,
        )
        if self._compiled_merge is None:
            self._compiled_merge = merge_drafts[(rows,)](*arguments, num_warps=MERGE_WARPS)
        else:
            self._compiled_merge[rows, 1, 1](*arguments)
        return self._records[:rows].to("cpu", non_blocking=True, copy=True)

    def _filled(self, value: int, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.full(shape, value, dtype=dtype, device=self._device)

    def _pinned(self, values: Sequence[object], dtype: torch.dtype) -> torch.Tensor:
        """A copy from pageable memory would wait for the device."""
        pin = self._device.type != "cpu"
        return torch.tensor(values, dtype=dtype, device="cpu", pin_memory=pin)

    def _uploaded(self, values: Sequence[object]) -> torch.Tensor:
        return self._pinned(values, torch.int64).to(self._device, non_blocking=True)
