"""The constants that the kernels share. A Triton function can read only `constexpr` globals."""

import triton.language as tl

from .. import draft, records, search, texts

CONTEXT, PREDICTION, SHARED = map(tl.constexpr, draft.TEXTS)
NO_TEXT = tl.constexpr(-1)
MAX_MATCH_LENGTH = tl.constexpr(draft.MAX_MATCH_LENGTH)
WINDOW, MIN_COPY_LENGTH = tl.constexpr(search.WINDOW), tl.constexpr(search.MIN_COPY_LENGTH)
SHORT_NGRAM, MIDDLE_NGRAM, LONG_NGRAM = map(tl.constexpr, texts.NGRAM_SIZES)
MULTIPLIER, HASH_MASK, FOLD = map(tl.constexpr, (texts.MULTIPLIER, texts.HASH_MASK, texts.FOLD))
SLOTS, SEPARATOR = tl.constexpr(texts.SLOTS), tl.constexpr(texts.SEPARATOR)

# The columns of a request's state. The first five are set once, as the request is added: the
# lengths of its prompt, its prefill and its prediction, its greatest total length, and the scope
# whose answers it shares, or 0 for none.
PROMPT, PREFILL, PREDICTED, LIMIT, SCOPE = map(tl.constexpr, range(5))
# How many tokens the cursor has passed, and then the cursor and the anchors of `Search`.
SEEN, CURSOR_TEXT, CURSOR_POSITION, CURSOR_LENGTH = map(tl.constexpr, range(5, 9))
CONTEXT_ANCHOR, PREDICTION_ANCHOR, STATE_SIZE = map(tl.constexpr, range(9, 12))

# The columns of a request's record.
MADE, DEPTH, AGREED = map(tl.constexpr, (records.MADE, records.DEPTH, records.AGREED))
NUM_KEPT, TOKENS = map(tl.constexpr, (records.NUM_KEPT, records.TOKENS))
FOUND_TEXT, FOUND_LENGTH, FOUND_COUNT = map(
    tl.constexpr, (records.FOUND_TEXT, records.FOUND_LENGTH, records.FOUND_COUNT)
)
TAIL_TEXT, TAIL_LENGTH, TAIL_COUNT = map(
    tl.constexpr, (records.TAIL_TEXT, records.TAIL_LENGTH, records.TAIL_COUNT)
)

# How many positions one program indexes or compares at a time.
BLOCK = tl.constexpr(256)
