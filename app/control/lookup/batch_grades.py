"""`DraftTracker.grade` for hundreds of requests at once, without its learning.

A loop over 256 requests would take the scheduler longer than a GPU takes for the step.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from .draft import MAX_MATCH_LENGTH, PREDICTION
from .forecast import state_of
from .match_acceptance import COPY_LEVEL_BOUNDS, length_bucket
from .records import (
    FOUND_COUNT,
    FOUND_LENGTH,
    FOUND_TEXT,
    NUM_KEPT,
    TAIL_COUNT,
    TAIL_LENGTH,
    TAIL_TEXT,
    TOKENS,
)
from .tracker import COPY_RATE_DECAY

_BUCKETS = np.array([length_bucket(length) for length in range(MAX_MATCH_LENGTH + 1)])


class BatchGrades(NamedTuple):
    """Each array has an entry for each request."""

    # How much of the model's own draft would have been accepted.
    model_accepted: np.ndarray
    # The tokens verified and those accepted, for each of `tracker.SOURCES`. Shape (2, 3, requests).
    by_source: np.ndarray
    copy_rates: np.ndarray
    states: np.ndarray


def grade_batch(
    rows: np.ndarray,
    depth: int,
    num_verified: Sequence[int],
    outputs: Sequence[Sequence[int]],
    copy_rates: Sequence[float],
) -> BatchGrades:
    """`rows` are those of `DraftRecords`, in the order of the other three."""
    header = rows[:, :TOKENS].T
    kept, found_count = header[NUM_KEPT], header[FOUND_COUNT]
    # Positions come first, so that each operation runs along the requests, which are many.
    merged, found, model = drafts = rows[:, TOKENS:].T.reshape(3, -1, len(rows))
    output, num_output = _padded(outputs)
    compared = min(len(output), len(merged))
    hits, lookup_hits, model_hits = _leading(drafts[:, :compared] == output[:compared])
    hits = np.minimum(hits, kept + header[TAIL_COUNT])
    lookup_hits = np.minimum(lookup_hits, found_count)

    tail_hits = (hits - np.maximum(0, kept - header[TAIL_LENGTH] + 1)) * (hits > kept)
    copied, decay = np.maximum(lookup_hits, tail_hits) / num_output, COPY_RATE_DECAY**num_output
    rates = np.array(copy_rates) * decay + copied * (1 - decay)
    match_lengths = (header[FOUND_LENGTH] + num_output) * (lookup_hits == num_output)
    levels = np.searchsorted(COPY_LEVEL_BOUNDS, rates, side="right")
    states = state_of(levels, _BUCKETS.take(match_lengths, mode="clip"))

    # A draft has three parts: what the model and the prediction agree on, the rest of what is kept
    # of the model's draft, and the tail.
    agreed = np.minimum(_leading(model[:depth] == found[:depth]), np.minimum(kept, found_count))
    ends = np.array([agreed * (header[FOUND_TEXT] == PREDICTION), kept, kept + header[TAIL_COUNT]])
    reached = np.minimum(ends, np.array([num_verified, num_output - 1])[:, None])
    first, second, third = reached.swapaxes(0, 1)
    predicted_tail = (third - second) * (header[TAIL_TEXT] == PREDICTION)
    by_source = np.stack(
        [second - first, third - second - predicted_tail, first + predicted_tail], axis=1
    )
    return BatchGrades(np.minimum(model_hits, depth), by_source, rates, states)


def _padded(outputs: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """A column for each request, filled up with -1, and each one's length."""
    lengths = np.fromiter(map(len, outputs), np.int32, len(outputs))
    padded = np.full((len(outputs), lengths.max()), -1, np.int32)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = list(chain.from_iterable(outputs))
    return padded.T, lengths


def _leading(same: np.ndarray) -> np.ndarray:
    """How many positions in a row are true, from the first. Positions are the last axis but one."""
    counts: np.ndarray = np.logical_and.accumulate(same, axis=-2).sum(axis=-2)
    return counts
