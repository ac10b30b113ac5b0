"""What a verification found. This is the JSON of `verify`, and a part of `results.json`."""

from typing import Literal

from pydantic import BaseModel

Verdict = Literal["passes", "fails", "inconclusive"]
# The one check that can fail although the output is right.
LOOKUP_ERRORS = "lookup errors"


class Difference(BaseModel):
    """The first token at which two greedy answers diverge."""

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


class LookedUp(BaseModel):
    """The draft tokens that came from the text, and from a prediction."""

    lookup_verified: float
    lookup_accepted: float
    prediction_verified: float
    prediction_accepted: float


class Check(BaseModel):
    name: str
    verdict: Verdict
    message: str
    verified_tokens: float | None = None
    accepted_tokens: float | None = None
    differences: list[Difference] = []
    p_value: float | None = None
    looked_up: LookedUp | None = None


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
    # Over all the checks. None where the lookup was not put to the test.
    looked_up: LookedUp | None = None
