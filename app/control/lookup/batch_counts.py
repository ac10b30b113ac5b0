"""`DraftTracker.count` for hundreds of requests at once.

A loop over 256 requests would take the scheduler a good part of a GPU's step.
"""

from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from .draft import PREDICTION
from .records import AGREED, DEPTH, FOUND_TEXT, MADE, NUM_KEPT, TAIL_COUNT, TAIL_TEXT, TOKENS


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
    size, width = len(rows), (rows.shape[1] - TOKENS) // 3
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
    own_tokens = np.fromiter(map(itemgetter(-1), outputs), np.int32, size)
    next_guesses = rows[np.arange(size), TOKENS + 2 * width + np.minimum(accepted, width - 1)]
    proved = (own_tokens == next_guesses) & (accepted <= kept) & (accepted < depth) & made
    return BatchCounts(
        depth,
        head[1] + proved,
        verified - np.maximum(whole[0], accepted),
        head - agreed,
        tail - predicted_tail,
        agreed + predicted_tail,
    )
