"""What a verification found. This is the JSON of `verify`, and a part of `results.json`."""

from typing import Literal

from pydantic import BaseModel

Verdict = Literal["passes", "fails", "inconclusive"]


class Difference(BaseModel):
    """The first token at which two greedy answers part."""

    where: str
    # From 1. Without logprobs it counts characters.
    position: int
    # None where that answer had ended.
    token: str | None
    reference_token: str | None
    # In nats: by how much the reference prefers its own token.
    margin: float | None
    near_tie: bool
    # Only when asked for.
    prompt: str | None = None
    after: str | None = None


class Check(BaseModel):
    name: str
    verdict: Verdict
    message: str
    verified_tokens: float | None = None
    accepted_tokens: float | None = None
    differences: list[Difference] = []
    p_value: float | None = None


class Score(BaseModel):
    right: int
    cut_short: int


class Accuracy(BaseModel):
    questions: int
    deployment: Score
    reference: Score


class Verification(BaseModel):
    verdict: Verdict
    tie_margin: float
    false_alarm_rate: float
    checks: list[Check]
    accuracy: Accuracy | None
