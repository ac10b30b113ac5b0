"""What `draftgate train` and its trainer tell each other, as files in the work folder."""

from pathlib import Path

from pydantic import BaseModel

JOB, EXAMPLES, ESTIMATE, PROGRESS = "job.json", "examples.sqlite", "estimate.json", "progress.json"
# The trainer holds a lock on this file, since it outlives a killed command for as long as it saves.
LOCK = "trainer.lock"
# How the trainer begins its last message when it exits with an error.
ERROR_PREFIX = "draftgate trainer: "


class TrainingOptions(BaseModel):
    """They are fixed once a step has been saved."""

    method: str
    # As the user named it.
    start_from: str | None
    max_length: int
    learning_rate: float | None


class Job(BaseModel):
    options: TrainingOptions
    target_name: str
    # These two are folders on this machine.
    target: Path
    start_from: Path | None
    trust_remote_code: bool
    seed: int
    work: Path
    checkpoint: Path
    # The examples' tokens in all, and in the longest. Upper guesses until all answers are there.
    tokens: int = 0
    longest: int = 0
    # The rest is known once there is an estimate.
    max_cache_bytes: int = 0
    spread: bool = False
    # Unix time.
    deadline: float = 0


class Estimate(BaseModel):
    device: str
    # 0 on a CPU.
    gpus: int
    # The least that is free on any GPU, or the machine's free memory.
    free_bytes: int
    trained_parameters: int
    # In each process: for the target, and for all else.
    target_bytes: int
    training_bytes: int
    # On disk: for saved states and the result, and for the hidden states of all examples.
    state_bytes: int
    hidden_state_bytes: int


class Evaluation(BaseModel):
    """One point of the learning curve, on held-out answers."""

    step: int
    epochs: float
    # Spent training, summed over resumptions.
    seconds: float
    # The mean since the point before. None before the first step.
    training_loss: float | None
    loss: float
    # The share of the drafts whose token at each position would be accepted.
    acceptance: list[float]

    @property
    def accepted_length(self) -> float:
        return 1 + sum(self.acceptance)


class Progress(BaseModel):
    # How far along the schedule it is, from 0 to 1.
    done: float = 0
    step: int = 0
    # Batches so far, over all processes and epochs.
    batches: int = 0
    seconds: float = 0
    # It is fixed at the first step, so that the batches are the same on any later device.
    batch_tokens: int = 0
    # The first held-out examples, on which every evaluation runs.
    evaluated_examples: int = 0
    curve: list[Evaluation] = []
    peak_memory_bytes: int = 0

    @property
    def best(self) -> Evaluation:
        """The weights of this point are the result."""
        return max(self.curve, key=lambda point: point.accepted_length)
