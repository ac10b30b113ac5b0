"""Try the kernels on this machine, and print what was found as JSON. It needs no vLLM.

    selftest device|parity STEPS|graph STEPS|timing REQUESTS TOKENS

With no GPU, only `device` and `parity` can run, and `parity` needs TRITON_INTERPRET=1. Triton reads
that variable as it is imported, so each part runs in a process of its own.
"""

import json
import sys
from collections.abc import Mapping

import torch

_SEED = 1


def describe_device() -> Mapping[str, object]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return {
        "rocm": torch.version.hip,
        "cuda": torch.version.cuda,
        "gpus": [
            {
                "name": gpu.name,
                "architecture": gpu.gcnArchName
                if torch.version.hip
                else f"sm{gpu.major}{gpu.minor}",
                "memory_bytes": gpu.total_memory,
            }
            for gpu in map(torch.cuda.get_device_properties, range(count))
        ],
    }


def run(part: str, *sizes: int) -> Mapping[str, object]:
    if part == "device":
        return describe_device()
    # These are imported late, so that the device is described even where Triton is broken.
    from .parity import Traffic
    from .replay import ReplayedTraffic, time_steps

    device = "cuda" if torch.cuda.is_available() else "cpu"  # ROCm's torch says cuda too.
    if part == "timing":
        return time_steps(sizes[0], sizes[1], device)
    traffic = {"parity": Traffic, "graph": ReplayedTraffic}[part](_SEED, device)
    for _ in range(sizes[0]):
        traffic.step()
    return traffic.covered


if __name__ == "__main__":
    print(json.dumps(run(sys.argv[1], *map(int, sys.argv[2:]))))
