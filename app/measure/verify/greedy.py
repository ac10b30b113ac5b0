"""Where two greedy answers diverge, and whether rounding explains it."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

from ...workloads import Prompt
from .cases import VerifyOptions
from .collect import REFUSED, Completion, Token
from .findings import Difference


def both_support(candidate: Completion, reference: Completion, prompt: Prompt) -> bool:
    """Whether both servers applied the request's sampling options."""
    if candidate is REFUSED or reference is REFUSED:
        return False
    if "min_p" not in prompt.extra:
        return True
    # A server that ignores min_p samples freely, and then no two answers are alike.
    tokens = reference.tokens or ()
    return bool(tokens) and all(one.logprob >= one.top[0][1] for one in tokens)


def difference(
    candidate: Completion, reference: Completion, prompt: Prompt, options: VerifyOptions
) -> Difference | None:
    a: Sequence[str] = candidate.parsed + candidate.text
    b: Sequence[str] = reference.parsed + reference.text
    if candidate.tokens and reference.tokens:
        a = [token.text for token in candidate.tokens]
        b = [token.text for token in reference.tokens]
    if a == b:
        return None
    place = next(place for place, (x, y) in enumerate(zip_longest(a, b)) if x != y)
    margin = None
    if candidate.tokens and reference.tokens:
        margin = _margin(candidate.tokens, reference.tokens, place, prompt.extra)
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


def _margin(
    candidate: Sequence[Token], reference: Sequence[Token], place: int, fields: Mapping[str, Any]
) -> float | None:
    if place >= min(len(candidate), len(reference)):
        # One answer ended, and its EOS is not listed. In the other, EOS was second at best.
        margin = _lead(max(candidate, reference, key=len)[place])
    elif top := reference[place].top:
        ours, theirs = candidate[place], reference[place]
        # A token that is not listed is at most as likely as the last that is.
        unlisted = min(ours.logprob, top[-1][1])
        gap = theirs.logprob - next((p for text, p in top if text == ours.text), unlisted)
        # By default a server reports logprobs from before its penalties, so the gap is tried with
        # and without them. They are also from before its masks, so either sign of the gap counts.
        earlier = [token.text for token in reference[:place]]
        shift = _penalty(ours.text, earlier, fields) - _penalty(theirs.text, earlier, fields)
        margin = min(abs(gap), abs(gap + shift))
    else:
        return None
    # Tokens that are part of a character all decode alike, so the divergence may be at one.
    for token in reversed(reference[:place]):
        if token.text and not token.text.endswith("\ufffd"):
            break
        margin = min(margin, _lead(token))
    return margin


def _penalty(token: str, earlier: Sequence[str], fields: Mapping[str, Any]) -> float:
    count = earlier.count(token)
    each, once = fields.get("frequency_penalty", 0), fields.get("presence_penalty", 0)
    return float(each * count + once * bool(count))


def _lead(token: Token) -> float:
    return token.top[0][1] - token.top[1][1] if len(token.top) > 1 else 0
