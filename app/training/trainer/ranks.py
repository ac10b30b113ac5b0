"""Data parallelism over the processes that `torchrun` starts. It also works with only one."""

import datetime
import os
import resource
from collections.abc import Iterable
from typing import TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

# The other ranks must wait for as long as rank 0 evaluates and saves.
_TIMEOUT = datetime.timedelta(hours=2)


class Ranks:
    def __init__(self) -> None:
        self.rank = int(os.environ.get("RANK", 0))
        self.count = int(os.environ.get("WORLD_SIZE", 1))
        self.device = torch.device("cpu")
        if torch.cuda.is_available():  # ROCm's torch calls its GPUs cuda too.
            self.device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            torch.cuda.set_device(self.device)
        # On Hopper torch prefers cuDNN's attention, which can give NaN with a mask (pytorch#196678)
        # and builds a plan for every new length.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.is_first, self.on_gpu = self.rank == 0, bool(self.device.type == "cuda")
        # A CPU is no faster with large batches, and takes more steps with small ones.
        self.batch_tokens = 4096 if self.on_gpu else 512
        if self.count > 1:
            dist.init_process_group("nccl" if self.on_gpu else "gloo", timeout=_TIMEOUT)

    def broadcast(self, value: T) -> T:
        """Return the value that rank 0 gave."""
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
