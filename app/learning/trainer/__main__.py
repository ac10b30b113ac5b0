"""Usage: python -m draftgate.learning.trainer new-head|learn, with a `Job` on stdin."""

import contextlib
import os
import resource
import sys
import traceback
import warnings
from pathlib import Path

import torch

from ...errors import DraftgateError
from ...training.trainer.learner import TRAINEES, Diverged, Learner
from ...training.trainer.ranks import Ranks
from ..memory import RUNTIME_BYTES
from .link import Link
from .loop import OnlineTraining


def main(task: str, link: Link) -> None:
    job, ranks = link.job, Ranks()
    if task == "new-head":
        Learner(TRAINEES[job.models.method](job.models, None), ranks).export(job.scratch)
        return
    os.setpgid(0, 0)  # Ctrl-C is for the gateway, which ends this process itself.
    # A core dump would put the users' hidden states on the disk.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # If memory runs out, the kernel is to kill this first.
        Path("/proc/self/oom_score_adj").write_text("1000")
    if ranks.on_gpu:
        hold_device_memory(job.device_bytes - RUNTIME_BYTES, ranks.device)
    link.start()
    OnlineTraining(link, ranks).run()


def hold_device_memory(size: int, device: torch.device) -> None:
    """Take all of it now, and never more, so that the engine cannot run out because of us."""
    total = torch.cuda.get_device_properties(device).total_memory
    torch.empty(size, dtype=torch.uint8, device=device)  # torch's allocator keeps the block.
    # Small tensors come from a pool of their own.
    torch.cuda.set_per_process_memory_fraction(min(1, (size + RUNTIME_BYTES / 4) / total), device)


def explain(error: Exception) -> str:
    if isinstance(error, Diverged):
        return "A gradient was infinite or NaN, so the candidate is dropped."
    if isinstance(error, DraftgateError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return "The trainer ran out of memory. Stop what else uses the device or the host's memory."
    if "No space left" in f"{error} {error.__context__}":
        return "The disk is full, so no checkpoint can be written. Free some space."
    traceback.print_exception(error)
    return f"The trainer failed with {type(error).__name__}. Report that, with the log above."


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # The libraries' warnings would go into the gateway's log.
    link, code = Link(), 0
    try:
        main(sys.argv[1], link)
    except Exception as error:
        link.set(failure=explain(error))
        link.flush()
        code = 1
    os._exit(code)  # Python's own teardown would wait for our threads' locks.
