"""`DraftTracker.count` for hundreds of requests at once.

A loop over 256 requests would take the scheduler a good part of a GPU's step.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..draft import PREDICTION
from ..records import AGREED, DEPTH, FOUND_TEXT, MADE, NUM_KEPT, TAIL_COUNT, TAIL_TEXT, TOKENS


class BatchCounts(NamedTuple):
    """The last axis of each array is the requests."""

    # As in `StepGrades`.
    model_lengths: np.ndarray
    model_accepted: np.ndarray
    padding: np.ndarray
    # Each of these has two rows: the tokens verified, and those accepted.
    model: np.ndarray
    lookup: np.ndarray
    prediction: np.ndarray


def count_batch(
    rows: np.ndarray, num_verified: Sequence[int], outputs: Sequence[Sequence[int]]
) -> BatchCounts:
    """`rows` are the requests' records. A request with none verified the model's own draft."""
    width = (rows.shape[1] - TOKENS) // 3
    counts = np.frombuffer(bytes(num_verified) + bytes(map(len, outputs)), np.uint8).reshape(2, -1)
    verified, accepted = counts = counts - np.array([[0], [1]], np.int32)
    header = np.ascontiguousarray(rows[:, :TOKENS].T)
    if not (made := header[MADE] != 0).all():
        header *= made
        header[[DEPTH, NUM_KEPT]] += verified * ~made
    depth, kept = header[DEPTH], header[NUM_KEPT]

    # A draft has three parts: what the model and the prediction agree on, the rest of what is kept
    # of the model's draft, and the tail.
    agreed = np.minimum(counts, header[AGREED] * (header[FOUND_TEXT] == PREDICTION))
    head, whole = np.minimum(counts, kept), np.minimum(counts, kept + header[TAIL_COUNT])
    tail = whole - head
    predicted_tail = tail * (header[TAIL_TEXT] == PREDICTION)

    # The target's own token can prove a token of the model right that the step did not verify.
    model_accepted = head[1].copy()
    if len(cut := np.flatnonzero((accepted == head[0]) & (accepted < depth))):
        own_tokens = [outputs[index][-1] for index in cut.tolist()]
        model_accepted[cut] += rows[cut, TOKENS + 2 * width + accepted[cut]] == own_tokens
    return BatchCounts(
        depth,
        model_accepted,
        verified - np.maximum(whole[0], accepted),
        head - agreed,
        tail - predicted_tail,
        agreed + predicted_tail,
    )
