"""Short requests that test whether each sampling option applies at every position of a draft.

The prompts repeat themselves, so that any drafter's tokens are accepted until the option acts.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...workloads import Prompt

OPTION_TOKENS = 12
# Model-written.
VERSE_START = "The owl"
VERSE_REST = " left the barn at dusk, flew over nine wet fields, and came home.\n"
_VERSES = (VERSE_START + VERSE_REST) * 2 + VERSE_START
_LOOP = "tick tock " * 8 + "tick"
_ID_FIELDS = ("stop_token_ids", "allowed_token_ids", "logit_bias")

# By option: the prompt, and the fields of each request. A token is named here by its position in
# `VERSE_REST`, and `with_token_ids` puts its id there.
_REQUESTS: Mapping[str, tuple[str, Sequence[Mapping[str, Any]]]] = {
    "min_tokens": (
        _VERSES,
        # The answer may end at each position in turn, so that one ends just after a draft. In the
        # last two, the stop token comes one position too early, and must be masked.
        [{"min_tokens": n, "stop_token_ids": [n]} for n in range(2, OPTION_TOKENS)]
        + [{"min_tokens": n + 1, "stop_token_ids": [n]} for n in (4, 5)],
    ),
    "stop": (_VERSES, [{"stop": ["barn", "flew"], "min_tokens": 5}]),
    "bad_words": (_VERSES, [{"bad_words": ["barn at dusk"]}]),
    "allowed_token_ids": (_VERSES, [{"allowed_token_ids": [0, 1, 2, 3, 6, 7]}]),
    "logit_bias": (_VERSES, [{"logit_bias": {"4": -100}}]),
    "structured_outputs": (_VERSES, [{"structured_outputs": {"regex": "[a-z ]{99}"}}]),
    # A min_p of 1 leaves only the likeliest token, so the answer is the greedy one.
    "min_p": (_VERSES, [{"min_p": 1, "temperature": 2}]),
    "frequency_penalty": (_LOOP, [{"frequency_penalty": 1.5}]),
    "presence_penalty": (_LOOP, [{"presence_penalty": 2}]),
    # Logprobs cannot show a mild penalty's near ties. This one rules out every repeated token.
    "repetition_penalty": (_LOOP, [{"repetition_penalty": 1000}]),
    "repetition_detection": (
        _LOOP,
        [{"repetition_detection": {"max_pattern_size": 4, "min_count": 2}}],
    ),
}
# A prompt's `where` is the name of its option, by which the report refers to it.
OPTION_PROMPTS = [
    Prompt([{"role": "user", "content": text}], option, extra={"temperature": 0, **fields})
    for option, (text, requests) in _REQUESTS.items()
    for fields in requests
]


def with_token_ids(prompt: Prompt, ids: Sequence[int] | None) -> Prompt | None:
    """Replace positions in `VERSE_REST` with token ids. Return None if it needs ids it lacks."""
    extra = dict(prompt.extra)
    for name in extra.keys() & set(_ID_FIELDS):
        if not ids:
            return None
        if name == "logit_bias":
            extra[name] = {str(ids[int(place)]): bias for place, bias in extra[name].items()}
        else:
            extra[name] = [ids[place] for place in extra[name]]
    return replace(prompt, extra=extra)
