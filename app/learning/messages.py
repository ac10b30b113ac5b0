"""What the API process, the workers and the trainer tell each other. None of it is stored."""

import os
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from ..engine.lifecycle.reaper import MARKER
from ..training.trainer.job import Models

# At most so many sequences are captured at once in an engine.
MAX_CAPTURED = 16
# A long sequence is cut into examples of about this many tokens.
EXAMPLE_TOKENS = 1024
# Only this many tokens at the end of a prompt are captured.
PROMPT_TOKENS = 512
# A candidate is scored on at most this many fresh examples.
EXAM_SIZE = 32


def capture_socket() -> str:
    """It is in the gateway's temporary folder, which no other user can enter."""
    return str(Path(os.environ[MARKER], "capture"))


class CapturedSequence(NamedTuple):
    req_id: str
    team: int
    prompt_length: int


class Rows(NamedTuple):
    """From a worker to the trainer: the captured tokens of one step, rejected drafts included."""

    # Every sequence that is being captured. One that is no longer listed has ended.
    sequences: list[CapturedSequence]
    # By request id, the number of its rows. The arrays have them in this order.
    counts: dict[str, int]
    tokens: NDArray[np.int64]
    positions: NDArray[np.int64]
    # The bits of bfloat16: the inputs of the layers that the drafter reads, then the last state.
    states: NDArray[np.int16]
    # The type of an exception in the capture.
    failure: str | None = None
    # A worker counts its messages, so that the trainer can tell when one was dropped.
    number: int = 0


class Job(BaseModel):
    """The first line on the trainer's stdin."""

    models: Models
    # Where it writes a candidate's checkpoint.
    scratch: Path
    share: float = 0
    min_gain: float = 0
    buffer_tokens: int = 0
    device_bytes: int = 0


class Order(BaseModel):
    """Each further line on the trainer's stdin."""

    busy: bool
    # It rises whenever the serving weights change.
    serial: int
    serving: Path
    # Whether this rise of `serial` was the promotion of the trainer's candidate.
    promoted: bool
    # For a head that began from nothing, the training steps that it has had. Otherwise None.
    steps_since_new: int | None


class Candidate(BaseModel):
    folder: Path
    # The `serial` of the weights that it has beaten.
    serial: int
    steps_since_new: int | None
    # Its acceptance length on the fresh requests, and that of the serving weights.
    acceptance_length: float
    serving_acceptance_length: float
    first_token_acceptance: float


class Report(BaseModel):
    """A line on the trainer's stdout. The counts and events are those since the last line."""

    state: Literal["starting", "waiting", "training", "paused"] = "starting"
    # How many more requests it would like to have captured.
    wanted: int = 0
    seconds: float = 0
    captured_tokens: int = 0
    trained_tokens: int = 0
    rejected: int = 0
    # The serving weights' acceptance length on fresh requests.
    score: float | None = None
    candidate: Candidate | None = None
    # The trainer exits after this. It is a sentence of cause and one of cure.
    failure: str | None = None
