"""Give a case's requests predictions, made from the server's own greedy answers."""

from collections.abc import Mapping
from dataclasses import replace

from .cases import Case

# Model-written.
_INSERTED = " as it were,"
_UNRELATED = "The ferry leaves at noon, and tickets are sold at the kiosk beside the pier. "


def with_predictions(case: Case, answers: Mapping[str, str]) -> Case:
    """`answers` are by each prompt's place. The wrong predictions come last, since a server that
    has just seen them may not try the others.
    """
    kinds, prompts = (_right, _nearly_right, _wrong), []
    for number, prompt in enumerate(case.prompts):
        kind = kinds[number * len(kinds) // len(case.prompts)]
        prediction = {"type": "content", "content": kind(answers.get(prompt.where) or _UNRELATED)}
        prompts.append(replace(prompt, extra={**prompt.extra, "prediction": prediction}))
    return replace(case, prompts=prompts)


def _right(answer: str) -> str:
    return answer


def _nearly_right(answer: str) -> str:
    """With an insertion and a deletion, after each of which the server must realign."""
    third = len(answer) // 3
    return answer[:third] + _INSERTED + answer[third : 2 * third] + answer[2 * third + third // 4 :]


def _wrong(answer: str) -> str:
    """Its start is right, so that the rest is drafted and has to be rejected."""
    return answer[: len(answer) // 8] + _UNRELATED
