"""A verification in words."""

from collections.abc import Iterator

from .findings import LOOKUP_ERRORS, Accuracy, Check, Difference, LookedUp, Verification

_VERDICTS = {
    "passes": "It passes: no change in the output was found.",
    "fails": "It fails: the output differs from the reference's.",
    "inconclusive": "It is inconclusive: not every check could be made.",
}
_SHOWN = 3


def lines(verification: Verification) -> Iterator[str]:
    for check in verification.checks:
        yield f"{check.verdict:<14}{check.name}: {describe_check(check)}"
        for difference in check.differences[:_SHOWN]:
            yield f"{'':<16}{describe_difference(difference)}"
    if verification.accuracy:
        yield f"{'':<14}{describe_accuracy(verification.accuracy)}"
    if verification.looked_up:
        yield f"{'':<14}{describe_lookup(verification.looked_up)}"
    yield ""
    yield describe_verdict(verification)
    yield describe_method(verification)


def describe_verdict(verification: Verification) -> str:
    if [check.name for check in verification.checks if check.verdict == "fails"] == [LOOKUP_ERRORS]:
        return "It fails: the lookup had an error, though no change in the output was found."
    return _VERDICTS[verification.verdict]


def describe_lookup(counts: LookedUp) -> str:
    sources = (
        ("the text", counts.lookup_verified, counts.lookup_accepted),
        ("predictions", counts.prediction_verified, counts.prediction_accepted),
    )
    return " ".join(
        f"Drafts from {source}: {verified:,.0f} tokens verified, {accepted:,.0f} accepted."
        if verified
        else f"Drafts from {source} are not covered: none was verified."
        for source, verified, accepted in sources
    )


def describe_method(verification: Verification) -> str:
    return (
        f"A near tie is a margin of up to {verification.tie_margin:g} nats. The sampled checks "
        f"together fail a correct server in at most {verification.false_alarm_rate:.1%} of runs."
    )


def describe_check(check: Check) -> str:
    if not check.verified_tokens:
        return check.message
    accepted = f"{check.accepted_tokens:,.0f} of {check.verified_tokens:,.0f}"
    text = f"{check.message} Draft tokens accepted: {accepted}"
    if counts := check.looked_up:
        text += (
            f" (lookup {counts.lookup_accepted:,.0f} of {counts.lookup_verified:,.0f}, "
            f"prediction {counts.prediction_accepted:,.0f} of {counts.prediction_verified:,.0f})"
        )
    return f"{text}."


def describe_difference(one: Difference) -> str:
    candidate, reference = (
        "the end" if t is None else repr(t) for t in (one.token, one.reference_token)
    )
    text = f"{one.where}, {'character' if one.margin is None else 'token'} {one.position}: "
    text += f"{candidate} where the reference has {reference}"
    if one.margin is not None:
        text += f", by a margin of {one.margin:.3f} ({'a near tie' if one.near_tie else 'clear'})"
    if one.prompt is not None:
        text += f", after {one.after!r}, for the prompt {one.prompt!r}"
    return f"{text}."


def describe_accuracy(accuracy: Accuracy) -> str:
    candidate, reference, asked = accuracy.deployment, accuracy.reference, accuracy.questions
    text = (
        f"Accuracy on {asked} questions: {candidate.right / asked:.1%}, "
        f"and {reference.right / asked:.1%} for the reference."
    )
    if candidate.cut_short or reference.cut_short:
        counts = f"{candidate.cut_short} and {reference.cut_short}"
        text += f" --max-tokens cut {counts} of the answers short."
    return text
