"""Triton kernels that keep the hash indexes of `lookup.texts` on the device."""

import triton
import triton.language as tl

from .. import draft, texts

# A Triton function can read only those globals that are `constexpr`.
CONTEXT, PREDICTION, SHARED = map(tl.constexpr, draft.TEXTS)
SHORT_NGRAM, MIDDLE_NGRAM, LONG_NGRAM = map(tl.constexpr, texts.NGRAM_SIZES)
MULTIPLIER, HASH_MASK, FOLD = map(tl.constexpr, (texts.MULTIPLIER, texts.HASH_MASK, texts.FOLD))
SLOTS, SEPARATOR = tl.constexpr(texts.SLOTS), tl.constexpr(texts.SEPARATOR)
# How many positions one program indexes or compares at a time.
BLOCK = tl.constexpr(256)

# The first columns of a request's state are set once, as it is added. They are the lengths of its
# prompt, its prefill and its prediction, its greatest total length, and the scope whose answers it
# shares, or 0 for none. `kernel` has the other columns.
PROMPT, PREFILL, PREDICTED, LIMIT, SCOPE = map(tl.constexpr, range(5))
STATE_SIZE = tl.constexpr(11)


@triton.jit
def add_to_index(
    index: tl.tensor,
    tokens: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    offset: tl.tensor,
    seed: tl.tensor,
    slots: tl.constexpr,
) -> None:
    """Index one block of positions from `first` on. An entry is the position plus `offset`."""
    positions = first + tl.arange(0, BLOCK)
    entries = (positions + offset).to(index.dtype.element_ty)
    value = (tl.full([BLOCK], 0, tl.int64) + seed) & HASH_MASK
    for back in tl.static_range(1, LONG_NGRAM + 1):
        live = (positions >= back) & (positions < end)
        token = tl.load(tokens + positions - back, live, 0)
        value = ((value + token + 1) * MULTIPLIER) & HASH_MASK
        if (back == SHORT_NGRAM) | (back == MIDDLE_NGRAM) | (back == LONG_NGRAM):
            # The latest position wins in any order of threads, so all ranks hold the same index.
            slot = (value ^ (value >> FOLD)) & (slots - 1)
            tl.atomic_max(index + slot, entries, live, sem="relaxed")


@triton.jit
def index_requests(
    req_indices: tl.tensor,
    states: tl.tensor,
    histories: tl.tensor,
    predictions: tl.tensor,
    indexes: tl.tensor,
    history_size: tl.constexpr,
    prediction_size: tl.constexpr,
) -> None:
    """Index the prefill and the prediction of new requests, with one program for each block."""
    first = tl.program_id(0).to(tl.int64) * BLOCK
    req_index = tl.load(req_indices + tl.program_id(1))
    state, index = states + req_index * STATE_SIZE, indexes + req_index * 2 * SLOTS
    prefill, predicted = tl.load(state + PREFILL), tl.load(state + PREDICTED)
    if first < prefill:
        add_to_index(index, histories + req_index * history_size, first, prefill, 0, 0, SLOTS)
    if first < predicted:
        prediction = predictions + req_index * prediction_size
        add_to_index(index + PREDICTION * SLOTS, prediction, first, predicted, 0, 0, SLOTS)


@triton.jit(do_not_specialize=["req_index"])
def share_answer(
    req_index: tl.tensor,
    states: tl.tensor,
    histories: tl.tensor,
    lengths: tl.tensor,
    ring: tl.tensor,
    ring_scopes: tl.tensor,
    ring_index: tl.tensor,
    ring_written: tl.tensor,
    history_size: tl.constexpr,
    ring_size: tl.constexpr,
    ring_slots: tl.constexpr,
) -> None:
    """Do what `AnswerRing.add` does, in one program."""
    state = states + req_index * STATE_SIZE
    prompt, scope, written = tl.load(state + PROMPT), tl.load(state + SCOPE), tl.load(ring_written)
    answer = histories + req_index.to(tl.int64) * history_size + prompt
    # The last step may have accepted tokens past `max_tokens`.
    count = tl.minimum(tl.load(lengths + req_index), tl.load(state + LIMIT)) - prompt
    count = tl.minimum(count, ring_size // 8)
    tl.debug_barrier()  # Every thread has read `ring_written` before one changes it.
    if count > 0:
        first = count * 0
        while first <= count:
            positions = first + tl.arange(0, BLOCK)
            tokens = tl.load(answer + positions, positions < count, SEPARATOR)
            cells = (written + positions) & (ring_size - 1)
            tl.store(ring + cells, tokens, positions <= count)
            tl.store(ring_scopes + cells, scope, positions <= count)
            add_to_index(ring_index, answer, first, count, written, scope, ring_slots)
            first += BLOCK
        tl.store(ring_written, written + count + 1)
