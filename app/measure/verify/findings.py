"""What a verification found. This is the JSON of `verify`, and a part of `results.json`."""

from typing import Literal

from pydantic import BaseModel

# From the worst to the best.
Verdict = Literal["fails", "inconclusive", "passes"]
# The one check that can fail although the output is right.
LOOKUP_ERRORS = "lookup errors"


class Difference(BaseModel):
    """The first token at which two greedy answers diverge."""

    where: str
    # This counts tokens from 1, or characters if there are no logprobs.
    position: int
    # A token is None if its answer had already ended.
    token: str | None
    reference_token: str | None
    # How much the reference prefers its own token, in nats.
    margin: float | None
    near_tie: bool
    # These are set only with --show-prompts.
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
    # This sums all the checks, and is None if the lookup was not tested.
    looked_up: LookedUp | None = None
