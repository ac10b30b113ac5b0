"""Counts a step's verified and accepted tokens by source, and grades the drafter's own drafts."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from ..draft import CONTEXT, PREDICTION, Draft, common_prefix_length
from ..records import (
    AGREED,
    FOUND_TEXT,
    MADE,
    MODEL_COUNT,
    NUM_KEPT,
    TAIL_COUNT,
    TAIL_TEXT,
    TOKENS,
)

SOURCES = ("model", "lookup", "prediction")


@dataclass
class SourceCounts:
    drafted: dict[str, int] = field(default_factory=lambda: dict.fromkeys(SOURCES, 0))
    accepted: dict[str, int] = field(default_factory=lambda: dict.fromkeys(SOURCES, 0))

    def add(self, source: str, drafted: int, accepted: int) -> None:
        self.drafted[source] += drafted
        self.accepted[source] += accepted


@dataclass(slots=True)
class StepGrades:
    """Filled by `add` for each of a step's requests, or by one call of `add_batch`.

    Both divide a draft into three parts. The tokens that the drafter and the prediction agree on
    count as the prediction's, as they do in `usage`. Then comes the rest of what was kept of the
    drafter's draft, and then the tail. Any further verified token is padding.
    """

    # The totals of all steps, which this one is added to.
    counts: SourceCounts
    # How many of the drafter's positions the acceptance rates may be learnt from.
    num_positions: int
    # The requests whose prediction is the gateway's own hints, whose tokens count as the lookup's.
    hinted: Collection[str] = ()
    # For each request, the length of the drafter's own draft and how much of it was right, even if
    # the step verified a looked-up draft in its place.
    model_lengths: list[int] = field(default_factory=list)
    model_accepted: list[int] = field(default_factory=list)
    # By request, how many of the prediction's tokens were verified, and how many accepted.
    predicted: dict[str, tuple[int, int]] = field(default_factory=dict)
    # By request, how many of the lookup's own tokens were accepted, if any were.
    looked_up: dict[str, int] = field(default_factory=dict)
    # By request, how many verified tokens only filled its draft up to the batch's width.
    padding: dict[str, int] = field(default_factory=dict)

    def add(
        self, req_id: str, draft: Draft | None, num_verified: int, output: Sequence[int]
    ) -> None:
        """With no `draft`, the step verified the drafter's own."""
        num_accepted = len(output) - 1
        if draft is None:
            self.counts.add("model", num_verified, num_accepted)
            self.model_lengths.append(num_verified)
            self.model_accepted.append(num_accepted)
            return
        self.model_lengths.append(len(draft.model))
        self.model_accepted.append(common_prefix_length(draft.model, output))
        predicted = None if req_id in self.hinted else PREDICTION
        agreed = min(draft.num_kept, draft.num_agreed) if draft.found.text == predicted else 0
        parts = (
            ("prediction", agreed),
            ("model", draft.num_kept - agreed),
            ("prediction" if draft.tail.text == predicted else "lookup", len(draft.tail.tokens)),
        )
        for source, length in parts:
            if drafted := min(length, num_verified):
                accepted = min(drafted, num_accepted)
                self.counts.add(source, drafted, accepted)
                num_verified, num_accepted = num_verified - drafted, num_accepted - accepted
                if source == "prediction":
                    before = self.predicted.get(req_id, (0, 0))
                    self.predicted[req_id] = before[0] + drafted, before[1] + accepted
                elif source == "lookup" and accepted:
                    self.looked_up[req_id] = accepted
        # Padding is a real token, so by chance it may be accepted, and then does not count.
        if num_verified > num_accepted:
            self.padding[req_id] = num_verified - num_accepted

    def add_batch(
        self,
        rows: np.ndarray,
        req_ids: Sequence[str],
        num_verified: Sequence[int],
        outputs: Sequence[Sequence[int]],
    ) -> None:
        """`add` for every request at once, from the `rows` of their records.

        A loop over 256 requests would take the scheduler a good part of a GPU's step.
        """
        packed = np.frombuffer(bytes(num_verified) + bytes(map(len, outputs)), np.uint8)
        # This and each part of the drafts below have two rows: tokens verified, and accepted.
        verified, accepted = tokens = packed.reshape(2, -1) - np.array([[0], [1]], np.int32)
        header = rows[:, :TOKENS].T.copy()
        if not (made := header[MADE] != 0).all():  # Some verified the drafter's own draft.
            header *= made
            header[[MODEL_COUNT, NUM_KEPT]] += verified * ~made
        model_lengths, kept = header[MODEL_COUNT], header[NUM_KEPT]
        if self.hinted:
            hinted = np.fromiter(map(self.hinted.__contains__, req_ids), bool, len(req_ids))
            header[FOUND_TEXT, hinted] = header[TAIL_TEXT, hinted] = CONTEXT

        agreed = np.minimum(tokens, header[AGREED] * (header[FOUND_TEXT] == PREDICTION))
        head, whole = np.minimum(tokens, kept), np.minimum(tokens, kept + header[TAIL_COUNT])
        tail = whole - head
        predicted_tail = tail * (header[TAIL_TEXT] == PREDICTION)
        self.counts.add("model", *(head - agreed).sum(axis=1).tolist())
        drafted, right = (tail - predicted_tail).tolist()
        self.counts.add("lookup", sum(drafted), sum(right))
        self.looked_up = dict(compress(zip(req_ids, right, strict=True), right))
        if (predicted := agreed + predicted_tail).any():
            drafted, right = predicted.tolist()
            self.counts.add("prediction", sum(drafted), sum(right))
            by_request = zip(req_ids, zip(drafted, right, strict=True), strict=True)
            self.predicted = dict(compress(by_request, drafted))
        if (padding := verified - np.maximum(whole[0], accepted)).any():
            self.padding = dict(zip(req_ids, padding.tolist(), strict=True))

        # The target's own token can confirm a token of the drafter that the step did not verify.
        model_accepted, model_at = head[1], TOKENS + 2 * (rows.shape[1] - TOKENS) // 3
        if len(cut := np.flatnonzero((accepted == head[0]) & (accepted < model_lengths))):
            own_tokens = [outputs[index][-1] for index in cut.tolist()]
            model_accepted[cut] += rows[cut, model_at + accepted[cut]] == own_tokens
        self.model_lengths, self.model_accepted = model_lengths.tolist(), model_accepted.tolist()
