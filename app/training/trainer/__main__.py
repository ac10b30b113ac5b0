"""Usage: python -m draftgate.training.trainer estimate|train JOB.json

When stdin closes, the trainer saves and exits, so it ends even if its parent is killed.
"""

import contextlib
import fcntl
import os
import signal
import sys
import threading
import traceback
from pathlib import Path

import torch

from ...errors import DraftgateError
from ...utils import hardware
from ...utils.files import write_text
from .job import ERROR_PREFIX, ESTIMATE, LOCK, Estimate, Job
from .learner import TRAINEES
from .loop import Training
from .ranks import Ranks
from .target import STORED, target_bytes, text_config

# The memory of torch and transformers themselves, or of a GPU's context and kernels.
_RUNTIME_BYTES = hardware.GIB


def main(task: str, job: Job) -> None:
    stop = threading.Event()

    def watch() -> None:
        os.read(0, 1)
        stop.set()

    threading.Thread(target=watch, daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    with (job.work / LOCK).open("a+") as lock:
        with contextlib.suppress(OSError):  # Some network file systems have no such lock.
            fcntl.flock(lock, fcntl.LOCK_SH)
        if task == "estimate":
            write_text(job.work / ESTIMATE, estimate(job, Ranks()).model_dump_json())
        else:
            Training(job, Ranks(), stop).run()


def estimate(job: Job, ranks: Ranks) -> Estimate:
    """This builds the drafter, so it also finds a checkpoint that cannot be trained."""
    gpus = torch.cuda.device_count()
    free = [torch.cuda.mem_get_info(gpu)[0] for gpu in range(gpus)] or [hardware.available_memory()]
    if job.models.method != "draft-model":
        return _estimate(job, ranks, gpus, free)
    # A draft model can learn from the tokens alone, so it does without a target that is too large,
    # or that transformers cannot run.
    with contextlib.suppress(DraftgateError, ValueError):
        needs = _estimate(job, ranks, gpus, free)
        quantized = getattr(text_config(job.models), "quantization_config", None)
        if needs.target_bytes + needs.training_bytes <= needs.free_bytes and not quantized:
            return needs
    job.models.has_hidden_states = False
    return _estimate(job, ranks, gpus, free)


def _estimate(job: Job, ranks: Ranks, gpus: int, free: list[int]) -> Estimate:
    trainee = TRAINEES[job.models.method](job.models, None)
    trained = sum(one.numel() for one in trainee.trained().values())
    weights = 4 * sum(one.numel() for one in trainee.model.parameters())
    step = trainee.activation_bytes(max(ranks.batch_tokens, job.longest))
    target = token_bytes = 0
    if trainee.target_layers is not None:
        target = target_bytes(job.models, ranks.device)
        features = (len(trainee.target_layers) + 1) * text_config(job.models).hidden_size
        token_bytes = features * STORED.itemsize
    return Estimate(
        device=torch.cuda.get_device_name() if gpus else "CPU",
        gpus=gpus,
        free_bytes=min(free),
        trained_parameters=trained,
        target_bytes=target,
        # Each trained parameter has a gradient and AdamW's two moments.
        training_bytes=_RUNTIME_BYTES + weights + 12 * trained + step,
        # The weights, their moments and the best weights exist twice while they are replaced.
        state_bytes=32 * trained + weights,
        hidden_state_bytes=token_bytes * job.tokens,
    )


def explain(error: Exception) -> str:
    if isinstance(error, DraftgateError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return "The trainer ran out of memory. Stop what else uses it, or lower --max-length."
    if "No space left" in f"{error} {error.__context__}":
        return "The disk is full. Free some space, and run the command again to resume."
    return f"The trainer failed ({type(error).__name__}: {' '.join(str(error).split())[:400]})."


if __name__ == "__main__":
    code = 0
    try:
        main(sys.argv[1], Job.model_validate_json(Path(sys.argv[2]).read_bytes()))
    except Exception as error:
        traceback.print_exc()
        print(ERROR_PREFIX + explain(error), file=sys.stderr)
        code = error.exit_code if isinstance(error, DraftgateError) else 1
    sys.stdout.flush()
    os._exit(code)  # In Python's own teardown, Triton prints a page of leaks below our last line.
