"""What `draftgate train` and its trainer tell each other, as files in the work folder."""

from pathlib import Path

from pydantic import BaseModel

JOB, EXAMPLES, ESTIMATE, PROGRESS = "job.json", "examples.sqlite", "estimate.json", "progress.json"
# The trainer locks this file, so that a new command can wait while an old one's trainer saves.
LOCK = "trainer.lock"
# How the trainer begins its last message when it exits with an error.
ERROR_PREFIX = "draftgate trainer: "
# The values of `model_type` whose MTP layers `speculators` can train.
MTP_FAMILIES = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")


class Models(BaseModel):
    """The drafter to train and its target. A name is the user's, and a path is a local folder."""

    method: str
    target_name: str
    target: Path
    start_name: str | None
    start_from: Path | None
    trust_remote_code: bool
    # Without the target's hidden states, a draft model learns only its tokens. A head needs them.
    has_hidden_states: bool = True
    # The size of a new head's vocabulary. None follows the examples.
    vocabulary: int | None = None


class Job(BaseModel):
    models: Models
    max_length: int
    learning_rate: float | None
    seed: int
    work: Path
    checkpoint: Path
    # The tokens of all examples, and of the longest. Answers still to come count at their limit.
    tokens: int
    longest: int
    # The remaining fields are set after the estimate. `spread` splits the target over all GPUs.
    max_cache_bytes: int = 0
    spread: bool = False
    # In Unix time.
    deadline: float = 0


class Estimate(BaseModel):
    device: str
    gpus: int
    # The free memory of the fullest GPU, or of the machine if it has no GPU.
    free_bytes: int
    trained_parameters: int
    # The memory of each process: for the target, and for everything else.
    target_bytes: int
    training_bytes: int
    # Disk space: for saved states and the result, and for the hidden states of all examples.
    state_bytes: int
    hidden_state_bytes: int


class Evaluation(BaseModel):
    """One point of the learning curve, on held-out answers."""

    step: int
    epochs: float
    # The time spent training, over all resumptions.
    seconds: float
    # The mean since the previous point, or None before the first step.
    training_loss: float | None
    loss: float
    # The share of the drafts whose token at each position would be accepted.
    acceptance: list[float]

    @property
    def acceptance_length(self) -> float:
        return 1 + sum(self.acceptance)


class Progress(BaseModel):
    # The share of the schedule that is complete, from 0 to 1.
    done: float = 0
    step: int = 0
    # Batches so far, over all processes and epochs.
    batches: int = 0
    seconds: float = 0
    # This is fixed at the first step, so that a run keeps its batches on another device.
    batch_tokens: int = 0
    # Every evaluation uses this many of the held-out examples, from the first.
    evaluated_examples: int = 0
    curve: list[Evaluation] = []
    peak_memory_bytes: int = 0

    @property
    def best(self) -> Evaluation:
        """The weights of this point are the result."""
        return max(self.curve, key=lambda point: point.acceptance_length)
