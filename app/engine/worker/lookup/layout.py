"""The constants that the kernels share. A Triton function can read no other kind of global."""

import triton.language as tl

from ....control.lookup import draft, search, texts
from ...messages import lookup_report

CONTEXT, PREDICTION, SHARED = map(tl.constexpr, draft.TEXTS)
NO_TEXT = tl.constexpr(-1)
LONGEST_MATCH = tl.constexpr(draft.LONGEST_MATCH)
WINDOW, ANCHORING = tl.constexpr(search.WINDOW), tl.constexpr(search.ANCHORING)
SHORT_ORDER, MIDDLE_ORDER, LONG_ORDER = map(tl.constexpr, texts.ORDERS)
MULTIPLIER, HASH_MASK, FOLD = map(tl.constexpr, (texts.MULTIPLIER, texts.HASH_MASK, texts.FOLD))
SLOTS, SEPARATOR = tl.constexpr(texts.SLOTS), tl.constexpr(texts.SEPARATOR)

# The columns of a request's state. The first five stay as they are when it is added: the lengths
# of its prompt, its prefill and its prediction, the most tokens that it may come to have, and the
# scope whose answers it shares. No scope is 0.
PROMPT, PREFILL, PREDICTED, LIMIT, SCOPE = map(tl.constexpr, range(5))
# How many of its tokens the cursor has passed, and then the cursor and anchors of `Search`.
SEEN, CURSOR_TEXT, CURSOR_POSITION, CURSOR_LENGTH = map(tl.constexpr, range(5, 9))
CONTEXT_ANCHOR, PREDICTION_ANCHOR, STATE_SIZE = map(tl.constexpr, range(9, 12))

# The columns of its record.
MADE, OWN, TOKENS = map(tl.constexpr, (lookup_report.MADE, lookup_report.OWN, lookup_report.TOKENS))
FOUND_TEXT, FOUND_LENGTH, FOUND_COUNT = map(
    tl.constexpr, (lookup_report.FOUND_TEXT, lookup_report.FOUND_LENGTH, lookup_report.FOUND_COUNT)
)
TAIL_TEXT, TAIL_LENGTH, TAIL_COUNT = map(
    tl.constexpr, (lookup_report.TAIL_TEXT, lookup_report.TAIL_LENGTH, lookup_report.TAIL_COUNT)
)

# How many positions one program indexes or compares at a time.
BLOCK = tl.constexpr(256)
