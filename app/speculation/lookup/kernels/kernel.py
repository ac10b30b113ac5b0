"""`Search.extend` and `Search.draft` as one Triton kernel, with one program for each request.

Read `lookup.search` first, since the names here are the same. `k` is the length of the drafter's
draft, and `width` is the max width. The tuple `texts` has the request's context and its length, and
its prediction and its length. Then it has the ring of answers: its tokens, its scopes, its size,
how much was written to it, and the scope that this request may read.
"""

import triton
import triton.language as tl

from .. import draft, search
from .. import records as layout
from .indexing import (
    BLOCK,
    CONTEXT,
    FOLD,
    HASH_MASK,
    LONG_NGRAM,
    MIDDLE_NGRAM,
    MULTIPLIER,
    PREDICTED,
    PREDICTION,
    PREFILL,
    SCOPE,
    SEPARATOR,
    SHARED,
    SHORT_NGRAM,
    SLOTS,
    STATE_SIZE,
    add_to_index,
)

NO_TEXT, MAX_MATCH_LENGTH = tl.constexpr(-1), tl.constexpr(draft.MAX_MATCH_LENGTH)
WINDOW, MIN_COPY_LENGTH = tl.constexpr(search.WINDOW), tl.constexpr(search.MIN_COPY_LENGTH)
# The columns of a request's state that change: how many of its tokens the cursor has passed, and
# the cursor and the anchors of `Search`.
SEEN, CURSOR_TEXT, CURSOR_POSITION, CURSOR_LENGTH = map(tl.constexpr, range(5, 9))
CONTEXT_ANCHOR, PREDICTION_ANCHOR = map(tl.constexpr, range(9, STATE_SIZE.value))
# The columns of a request's record.
MADE, MODEL_COUNT, AGREED = map(tl.constexpr, (layout.MADE, layout.MODEL_COUNT, layout.AGREED))
NUM_KEPT, TOKENS = map(tl.constexpr, (layout.NUM_KEPT, layout.TOKENS))
FOUND_TEXT, FOUND_LENGTH, FOUND_COUNT = map(tl.constexpr, layout.FOUND)
TAIL_TEXT, TAIL_LENGTH, TAIL_COUNT = map(tl.constexpr, layout.TAIL)
# The candidates are compared in parallel, in the order of `Search._candidates`: the cursor, a
# window at each anchor, and three entries from the index of each text.
_INDEXED = tl.constexpr(1 + 2 * WINDOW.value)
_CANDIDATES = tl.constexpr(triton.next_power_of_2(_INDEXED.value + 9))


@triton.jit
def _read(texts: tl.tuple, text: tl.tensor, positions: tl.tensor, check: tl.constexpr) -> tl.tensor:
    """The tokens at `positions`, with `SEPARATOR` for any that is outside the text.

    With `check`, an answer of another scope or one that was overwritten counts as outside too.
    """
    context, total, prediction, predicted, ring, ring_scopes, ring_size, written, scope = texts
    # Triton's interpreter cannot make a mask from a comparison of scalars.
    text, inside = tl.broadcast_to(text, positions.shape), positions >= 0
    tokens = tl.load(
        context + positions, (text == CONTEXT) & inside & (positions < total), SEPARATOR
    )
    tokens = tl.load(
        prediction + positions, (text == PREDICTION) & inside & (positions < predicted), tokens
    )
    cells, shared = positions & (ring_size - 1), (text == SHARED) & inside
    if check:
        shared &= (written - ring_size + MAX_MATCH_LENGTH <= positions) & (positions < written)
        shared &= tl.load(ring_scopes + cells, shared, 0) == scope
    return tl.load(ring + cells, shared, tokens)


@triton.jit
def _followed(texts: tl.tuple, text: tl.tensor, position: tl.tensor, seen: tl.tensor) -> tl.tensor:
    """How many tokens from `seen` on are those that the cursor expected."""
    context, total = texts[0], texts[1]
    lanes = tl.arange(0, BLOCK)
    followed, going = seen * 0, text != NO_TEXT
    while going:
        offsets = followed + lanes
        live = seen + offsets < total
        tokens = tl.load(context + seen + offsets, live, 0)
        same = live & (tokens == _read(texts, text, position + offsets, True))
        count = tl.min(tl.where(same, BLOCK, lanes))
        followed += count
        going = count == BLOCK
    return followed


@triton.jit
def _best(
    texts: tl.tuple,
    tables: tl.tuple,
    model: tl.tensor,
    k: tl.tensor,
    cursor_text: tl.tensor,
    cursor_position: tl.tensor,
) -> tl.tuple:
    """`Search._best`, for the context followed by `k` tokens of the drafter's draft."""
    context, total, scope = texts[0], texts[1], texts[8]
    index, ring_index, ring_slots, context_anchor, prediction_anchor = tables
    lanes = tl.arange(0, _CANDIDATES)

    # The lanes from `_INDEXED` on look up the context's end in the indexes.
    entry = lanes - _INDEXED
    text = tl.where(entry < 3, PREDICTION, tl.where(entry < 6, CONTEXT, SHARED))
    ngram_size = tl.where(
        entry % 3 == 0, LONG_NGRAM, tl.where(entry % 3 == 1, MIDDLE_NGRAM, SHORT_NGRAM)
    )
    value = tl.where(text == SHARED, scope & HASH_MASK, 0)
    for back in tl.static_range(1, LONG_NGRAM + 1):
        at = total + k - back
        token = tl.load(context + at, (at >= 0) & (at < total), 0).to(tl.int64)
        token = tl.load(model + at - total, at >= total, token)
        value = tl.where(ngram_size >= back, ((value + token + 1) * MULTIPLIER) & HASH_MASK, value)
    value ^= value >> FOLD
    live = (entry >= 0) & (entry < 9) & (ngram_size <= total + k)
    # The load is volatile, since this program has just changed the index.
    local = tl.load(
        index + text * SLOTS + (value & (SLOTS - 1)), live & (text != SHARED), 0, volatile=True
    )
    shared = live & (tl.where(text == SHARED, scope, 0) != 0)
    positions = tl.load(ring_index + (value & (ring_slots - 1)), shared, local.to(tl.int64))

    # The first lane is the cursor, and those after it are the two windows.
    windowed, predicting = entry < 0, lanes <= WINDOW
    anchor = tl.where(predicting, prediction_anchor, context_anchor)
    window = tl.where(anchor > 0, anchor + (lanes - 1) % WINDOW, 0)
    text = tl.where(windowed, tl.where(predicting, PREDICTION, CONTEXT), text)
    text = tl.where(lanes == 0, cursor_text, text).to(tl.int32)
    positions = tl.where(lanes == 0, cursor_position, tl.where(windowed, window, positions))
    # A match is of use only if the text goes on from there.
    text = tl.where(positions > 0, text, NO_TEXT)
    text = tl.where(_read(texts, text, positions, True) >= 0, text, NO_TEXT)

    # Compare the tokens before each candidate with the context's end, from the last backwards.
    backs = tl.arange(0, MAX_MATCH_LENGTH)
    ats = total + k - 1 - backs
    end = tl.load(context + ats, (ats >= 0) & (ats < total), SEPARATOR).to(tl.int64)
    end = tl.load(model + ats - total, ats >= total, end).to(tl.int32)
    before = _read(texts, text[:, None], positions[:, None] - 1 - backs[None, :], False)
    same = (before == end[None, :]) & (before >= 0)
    lengths = tl.min(tl.where(same, MAX_MATCH_LENGTH, backs[None, :]), 1)

    doubled = 2 * tl.where(lengths == positions, MAX_MATCH_LENGTH, lengths)
    scores = tl.where((text == PREDICTION) & (lengths >= MIN_COPY_LENGTH), doubled, lengths)
    ranks = scores * _CANDIDATES + (_CANDIDATES - 1 - lanes)
    won = (ranks == tl.max(ranks)) & (lengths > 0)
    length = tl.max(tl.where(won, lengths, 0))
    return tl.max(tl.where(won, text, NO_TEXT)), tl.max(tl.where(won, positions, 0)), length


@triton.jit
def _match(
    texts: tl.tuple, text: tl.tensor, position: tl.tensor, offsets: tl.tensor, max_count: tl.tensor
) -> tl.tuple:
    """`Search._match`: the tokens at `offsets` from the position, and how many there are."""
    steps = tl.maximum(offsets, 0).to(tl.int64)
    steps = tl.where(text == CONTEXT, steps % tl.maximum(texts[1] - position, 1), steps)
    tokens = _read(texts, text, position + steps, True)
    return tokens, tl.min(
        tl.where((offsets >= 0) & (tokens < 0), tl.minimum(offsets, max_count), max_count)
    )


@triton.jit(
    do_not_specialize=[
        "model_stride",
        "k",
        "context_override_length",
        "prediction_override_length",
        "shared_override_length",
    ],
    do_not_specialize_on_alignment=["req_indices", "models", "drafts"],
)
def merge_drafts(
    req_indices: tl.tensor,
    models: tl.tensor,
    model_stride: tl.tensor,
    k: tl.tensor,
    context_override_length: tl.tensor,
    prediction_override_length: tl.tensor,
    shared_override_length: tl.tensor,
    drafts: tl.tensor,
    records: tl.tensor,
    states: tl.tensor,
    histories: tl.tensor,
    lengths: tl.tensor,
    predictions: tl.tensor,
    indexes: tl.tensor,
    ring: tl.tensor,
    ring_scopes: tl.tensor,
    ring_index: tl.tensor,
    ring_written: tl.tensor,
    history_size: tl.constexpr,
    prediction_size: tl.constexpr,
    ring_size: tl.constexpr,
    ring_slots: tl.constexpr,
    vocabulary: tl.constexpr,
    width: tl.constexpr,
    padded_width: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    req_index = tl.load(req_indices + row)
    state, index = states + req_index * STATE_SIZE, indexes + req_index * 2 * SLOTS
    context, model = histories + req_index * history_size, models + row * model_stride
    record = records + row * (TOKENS + 3 * width)
    total = tl.minimum(tl.load(lengths + req_index), history_size).to(tl.int64)
    prefill = tl.load(state + PREFILL)
    columns = tl.arange(0, padded_width)
    model_tokens = tl.load(model + columns, columns < k, 0).to(tl.int32)
    merged = model_tokens

    made = total > prefill  # A request that is still in prefill gets no looked-up draft.
    if made:
        seen, cursor_text = tl.load(state + SEEN), tl.load(state + CURSOR_TEXT).to(tl.int32)
        cursor_position = tl.load(state + CURSOR_POSITION)
        cursor_length = tl.load(state + CURSOR_LENGTH)
        context_anchor = tl.load(state + CONTEXT_ANCHOR)
        prediction_anchor = tl.load(state + PREDICTION_ANCHOR)
        # Index the new output, including that of any steps in which the lookup did not run.
        first = tl.maximum(seen, prefill)
        while first < total:
            add_to_index(index, context, first, total, 0, 0, SLOTS)
            first += BLOCK
        # Other threads read the index and write the state next, so all must be done with both.
        tl.debug_barrier()

        texts = (
            context,
            total,
            predictions + req_index * prediction_size,
            tl.load(state + PREDICTED),
            ring,
            ring_scopes,
            ring_size,
            tl.load(ring_written),
            tl.load(state + SCOPE),
        )
        # This is `Search.extend`.
        followed = _followed(texts, cursor_text, cursor_position, seen)
        reached, copied = cursor_position + followed, cursor_length + followed >= MIN_COPY_LENGTH
        context_anchor = tl.where(copied & (cursor_text == CONTEXT), reached, context_anchor)
        prediction_anchor = tl.where(
            copied & (cursor_text == PREDICTION), reached, prediction_anchor
        )
        cursor_text = tl.where(seen + followed == total, cursor_text, NO_TEXT)

        # This is `Search.draft`.
        tables = (index, ring_index, ring_slots, context_anchor, prediction_anchor)
        text, position, length = _best(texts, tables, model, 0, cursor_text, reached)
        found, count = _match(texts, text, position, columns, width)
        agreed = tl.min(tl.where((columns < count) & (found == model_tokens), k, columns))
        agreed = tl.minimum(agreed, k)
        override_length = tl.where(
            text == PREDICTION, prediction_override_length, shared_override_length
        )
        override_length = tl.where(text == CONTEXT, context_override_length, override_length)
        wins = (length > 0) & (
            (agreed == k) | ((agreed < count) & (length + agreed >= override_length))
        )

        num_kept, tail = tl.where(wins, agreed, k), found
        tail_text, tail_count = tl.where(wins, text, NO_TEXT), tl.where(wins, count - agreed, 0)
        tail_length = tl.where(wins, tl.minimum(length + agreed, MAX_MATCH_LENGTH), 0)
        if (wins == 0) & (k > 0) & (k < width):
            tail_text, tail_position, tail_length = _best(texts, tables, model, k, NO_TEXT, 0)
            tail, tail_count = _match(texts, tail_text, tail_position, columns - k, width - k)
        merged = tl.where(
            columns < num_kept, model_tokens, tl.where(columns < num_kept + tail_count, tail, 0)
        )

        tl.store(state + SEEN, total)
        tl.store(state + CURSOR_TEXT, text)
        tl.store(state + CURSOR_POSITION, position)
        tl.store(state + CURSOR_LENGTH, length)
        tl.store(state + CONTEXT_ANCHOR, context_anchor)
        tl.store(state + PREDICTION_ANCHOR, prediction_anchor)
        tl.store(record + MODEL_COUNT, k)
        tl.store(record + AGREED, agreed)
        tl.store(record + NUM_KEPT, num_kept)
        tl.store(record + FOUND_TEXT, tl.where(length > 0, text, CONTEXT))
        tl.store(record + FOUND_LENGTH, length)
        tl.store(record + FOUND_COUNT, count)
        tl.store(record + TAIL_TEXT, tl.where(tail_length > 0, tail_text, CONTEXT))
        tl.store(record + TAIL_LENGTH, tail_length)
        tl.store(record + TAIL_COUNT, tail_count)
        tl.store(record + TOKENS + columns, merged, columns < width)
        tl.store(record + TOKENS + width + columns, found, columns < width)
        tl.store(record + TOKENS + 2 * width + columns, model_tokens, columns < k)
    tl.store(record + MADE, made.to(tl.int32))
    # The target embeds every column, and a prompt's image placeholder may have no embedding.
    merged = tl.where((merged >= 0) & (merged < vocabulary), merged, 0)
    tl.store(drafts + row * width + columns, merged, columns < width)
