"""Fit a job to this machine's memory and disk, or refuse it before it has cost anything."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from ..errors import MisfitError, UsageError
from ..utils.hardware import GIB
from .trainer.job import Estimate


@dataclass(frozen=True)
class Resources:
    processes: int
    # Whether one process splits the target over all GPUs, because it is too large for one.
    spread: bool
    cache_bytes: int
    description: str


def allot(
    estimate: Estimate, work: Path, processes: int | None, max_cache_bytes: int, skip_check: bool
) -> Resources:
    gpus, each = estimate.gpus, estimate.target_bytes + estimate.training_bytes
    if gpus and processes and processes > gpus:
        raise UsageError(f"Each process needs a GPU, and there are {gpus}. Lower --processes.")
    spread = gpus > 1 and not processes and each > estimate.free_bytes
    processes = 1 if spread else processes or max(1, gpus)
    memory = each if gpus else each * processes
    if spread:
        memory = estimate.target_bytes // gpus + estimate.training_bytes

    # A resumed run reuses the space of the files that it has already written.
    disk = shutil.disk_usage(work).free + sum(path.stat().st_size for path in work.rglob("*.pt"))
    spare = max(0, disk - estimate.state_bytes) // 2
    cache = min(estimate.hidden_state_bytes, max_cache_bytes, spare)

    where = f"{gpus if spread else processes} x {estimate.device}" if gpus else "the CPU"
    needs = f"about {_size(memory)} of memory{' on each' * (gpus > 1)}"
    if not skip_check and memory > estimate.free_bytes:
        raise MisfitError(
            f"Training on {where} needs {needs}, {_size(estimate.target_bytes)} of it for the "
            f"target, and {_size(estimate.free_bytes)} is free. Stop what else runs there, lower "
            "--max-length, or use --method draft-model, which can do without the target."
        )
    if not skip_check and estimate.state_bytes > disk:
        raise MisfitError(
            f"Training needs about {_size(estimate.state_bytes)} of disk, and {_size(disk)} is "
            "free. Free some, or choose another --out."
        )
    description = (
        f"Training {estimate.trained_parameters / 1e6:,.1f} million parameters on {where} needs "
        f"{needs} ({_size(estimate.free_bytes)} is free), and up to "
        f"{_size(estimate.state_bytes + cache)} of disk ({_size(disk)} is free)."
    )
    return Resources(processes, spread, cache, description)


def _size(count: int) -> str:
    return f"{count / GIB:,.1f} GiB"
