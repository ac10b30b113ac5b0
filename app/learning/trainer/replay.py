"""The examples to train on, in a buffer whose memory is taken at the start.

When it is full, it drops an example that has a close neighbour. So a kind of traffic that is rare,
or no longer comes, keeps its examples, and needs no label for that.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...training.trainer.examples import Example
from .intake import Captured

_SIGNATURE_SIZE = 256
# Each eviction looks for the closest neighbours of this many examples.
_EVICTION_SAMPLE = 32
# Very short examples must not make the search slow.
_MAX_EXAMPLES = 4096
# The share of the draws that go to an example that was never drawn, if there is one. The other
# draws are split evenly between the newest quarter of the buffer and all of it.
_NEW_SHARE = 0.6


@dataclass(eq=False)
class _Held:
    example: Example
    rows: NDArray[np.intp]
    signature: NDArray[np.float32]


class Replay:
    def __init__(self, tokens: int, width: int, seed: int | None = None) -> None:
        # Unlike zeros, ones make the kernel commit every page now.
        self._states = np.ones((tokens, width), np.int16)
        self._free = np.arange(tokens)
        self._held: list[_Held] = []  # The oldest is first.
        self._never_drawn: deque[_Held] = deque()
        self._random = np.random.default_rng(seed)
        self.undrawn_tokens = 0

    @property
    def examples(self) -> list[Example]:
        return [held.example for held in self._held]

    def add(self, captured: Captured) -> None:
        length = len(captured.states)
        while len(self._free) < length or len(self._held) >= _MAX_EXAMPLES:
            self._evict()
        rows, self._free = self._free[:length].copy(), self._free[length:]
        self._states[rows] = captured.states
        self._held.append(held := _Held(captured.example, rows, _signature(captured.example)))
        self._never_drawn.append(held)
        self.undrawn_tokens += length

    def draw(self, batch_tokens: int) -> tuple[list[Example], NDArray[np.int16]]:
        """Return at least one example, and their states. Padded, they fit in `batch_tokens`."""
        drawn: list[_Held] = []
        while True:
            is_new = self._never_drawn and self._random.random() < _NEW_SHARE
            first = 3 * len(self._held) // 4 if self._random.random() < 0.5 else 0
            any_one = self._held[self._random.integers(first, len(self._held))]
            held = self._never_drawn[0] if is_new else any_one
            longest = max(len(one.rows) for one in (*drawn, held))
            if drawn and longest * (len(drawn) + 1) > batch_tokens:
                break
            if is_new:
                self.undrawn_tokens -= len(self._never_drawn.popleft().rows)
            drawn.append(held)
        rows = np.concatenate([held.rows for held in drawn])
        return [held.example for held in drawn], self._states[rows]

    def _evict(self) -> None:
        """Drop the older of the two examples that are most alike."""
        signatures = np.stack([held.signature for held in self._held])
        sample = self._random.permutation(len(signatures))[:_EVICTION_SAMPLE]
        likeness = signatures[sample] @ signatures.T
        likeness[np.arange(len(sample)), sample] = -np.inf
        one, other = np.unravel_index(likeness.argmax(), likeness.shape)
        held = self._held.pop(min(int(sample[one]), int(other)))
        self._free = np.concatenate([self._free, held.rows])
        if held in self._never_drawn:
            self._never_drawn.remove(held)
            self.undrawn_tokens -= len(held.rows)


def _signature(example: Example) -> NDArray[np.float32]:
    """The answer's tokens, hashed into a unit vector. Two answers of one kind point alike."""
    tokens, counts = np.unique(example.tokens[example.prompt_length :], return_counts=True)
    mixed = tokens * 2654435761 >> 8  # Knuth's multiplicative hash.
    signs = 1 - 2 * (mixed // _SIGNATURE_SIZE % 2)
    vector = np.bincount(mixed % _SIGNATURE_SIZE, signs * np.sqrt(counts), _SIGNATURE_SIZE)
    return (vector / max(float(np.linalg.norm(vector)), 1e-9)).astype(np.float32)
