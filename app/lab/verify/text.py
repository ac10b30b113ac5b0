"""A verification in words."""

from collections.abc import Iterator

from app.lab.verify.findings import Accuracy, Check, Difference, Verification

VERDICTS = {
    "passes": "It passes: no change in the output was found.",
    "fails": "It fails: the output is not the reference's.",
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
    yield ""
    yield VERDICTS[verification.verdict]
    yield describe_method(verification)


def describe_method(verification: Verification) -> str:
    return (
        f"A near tie is a margin of up to {verification.tie_margin:g} nats. The sampled checks "
        f"together fail an honest server in at most {verification.false_alarm_rate:.1%} of runs."
    )


def describe_check(check: Check) -> str:
    if not check.verified_tokens:
        return check.message
    accepted = f"{check.accepted_tokens:,.0f} of {check.verified_tokens:,.0f}"
    return f"{check.message} Draft tokens accepted: {accepted}."


def describe_difference(one: Difference) -> str:
    ours, theirs = ("the end" if t is None else repr(t) for t in (one.token, one.reference_token))
    text = f"{one.where}, {'character' if one.margin is None else 'token'} {one.position}: "
    text += f"{ours} where the reference has {theirs}"
    if one.margin is not None:
        text += f", by a margin of {one.margin:.3f} ({'a near tie' if one.near_tie else 'clear'})"
    if one.prompt is not None:
        text += f", after {one.after!r}, for the prompt {one.prompt!r}"
    return f"{text}."


def describe_accuracy(accuracy: Accuracy) -> str:
    ours, theirs, asked = accuracy.deployment, accuracy.reference, accuracy.questions
    text = (
        f"Accuracy on {asked} questions: {ours.right / asked:.1%}, "
        f"and {theirs.right / asked:.1%} for the reference."
    )
    if ours.cut_short or theirs.cut_short:
        text += f" --max-tokens cut {ours.cut_short} and {theirs.cut_short} of the answers short."
    return text
