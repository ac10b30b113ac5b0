"""This process among those that `torchrun` started. Alone, every method is trivial."""

import datetime
import os
import resource
from collections.abc import Iterable
from typing import TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

# The others wait for the first process while it evaluates and saves.
_PATIENCE = datetime.timedelta(hours=2)


class Ranks:
    def __init__(self) -> None:
        self.rank = int(os.environ.get("RANK", 0))
        self.count = int(os.environ.get("WORLD_SIZE", 1))
        self.device = torch.device("cpu")
        if torch.cuda.is_available():  # ROCm's torch calls its GPUs cuda too.
            self.device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            torch.cuda.set_device(self.device)
        if self.count > 1:
            dist.init_process_group("nccl" if self.on_gpu else "gloo", timeout=_PATIENCE)

    @property
    def on_gpu(self) -> bool:
        return bool(self.device.type == "cuda")

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def as_on_first(self, value: T) -> T:
        values = [value]
        if self.count > 1:
            dist.broadcast_object_list(values)
        return values[0]

    def average_gradients(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters if self.count > 1 else ():
            if parameter.grad is None:  # As for an expert that no token of this batch chose.
                parameter.grad = torch.zeros_like(parameter)
            dist.all_reduce(parameter.grad)
            parameter.grad /= self.count

    def peak_memory_bytes(self) -> int:
        if self.on_gpu:
            return int(torch.cuda.max_memory_allocated())
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
