"""Where two greedy answers part, and whether rounding explains it."""

from collections.abc import Sequence
from itertools import zip_longest

from ..workloads import Prompt
from .cases import Options
from .collect import Answer, Token
from .findings import Difference


def difference(ours: Answer, theirs: Answer, prompt: Prompt, options: Options) -> Difference | None:
    a: Sequence[str] = ours.text
    b: Sequence[str] = theirs.text
    if ours.tokens and theirs.tokens:
        a, b = [token.text for token in ours.tokens], [token.text for token in theirs.tokens]
    if a == b:
        return None
    place = next(place for place, (x, y) in enumerate(zip_longest(a, b)) if x != y)
    margin = _margin(ours.tokens, theirs.tokens, place) if ours.tokens and theirs.tokens else None
    return Difference(
        where=prompt.where,
        position=place + 1,
        token=a[place] if place < len(a) else None,
        reference_token=b[place] if place < len(b) else None,
        margin=margin,
        near_tie=margin is not None and margin <= options.tie_margin,
        prompt=prompt.text if options.show_prompts else None,
        after="".join(b[:place]) if options.show_prompts else None,
    )


def _margin(ours: Sequence[Token], theirs: Sequence[Token], place: int) -> float | None:
    if place >= min(len(ours), len(theirs)):
        # One ended, and did not list its end token. That was at best the other's second choice.
        margin = _lead(max(ours, theirs, key=len)[place])
    elif top := theirs[place].top:
        # A token that is not listed is at most as likely as the last that is.
        chosen = next((logprob for text, logprob in top if text == ours[place].text), top[-1][1])
        margin = max(0, theirs[place].logprob - chosen)
    else:
        return None
    # Parts of a character all read alike, so the answers may have parted at one of those.
    for token in reversed(theirs[:place]):
        if token.text and not token.text.endswith("\ufffd"):
            break
        margin = min(margin, _lead(token))
    return margin


def _lead(token: Token) -> float:
    return token.top[0][1] - token.top[1][1] if len(token.top) > 1 else 0
