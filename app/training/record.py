"""`training.json`, format version 1: the state of a training run, and at its end the outcome."""

from typing import Literal

from pydantic import BaseModel

from .trainer.examples import Size
from .trainer.job import Estimate, Progress, TrainingOptions

VERSION = 1


class DataOptions(BaseModel):
    """They are fixed once an answer has been generated."""

    model: str
    workload: str
    seed: int
    chat: bool
    # None is each record's own.
    max_tokens: int | None
    temperature: float | None


class Record(BaseModel):
    version: Literal[1] = 1
    data: DataOptions
    options: TrainingOptions
    stage: Literal["reading", "generating", "training", "trained"] = "reading"
    # Of the budget, summed over resumptions: in all, and while the target wrote answers.
    seconds: float = 0
    generation_seconds: float = 0
    # Answers by their source, and the requests that gave none, by the reason.
    recorded: int = 0
    generated: int = 0
    left_out: dict[str, int] = {}
    # Examples over --max-length: those whose answer is cut, and those whose prompt is too long.
    cut: int = 0
    too_long: int = 0
    training: Size | None = None
    held_out: Size | None = None
    estimate: Estimate | None = None
    processes: int = 1
    progress: Progress = Progress()

    def leave_out(self, reason: str, count: int = 1) -> None:
        if count:
            self.left_out[reason] = self.left_out.get(reason, 0) + count
