"""The cores, memory and GPU that this process may really use, inside a container too."""

import os
import platform
from pathlib import Path
from typing import Any

GIB = 1 << 30
ROOT = Path("/")


def cores(root: Path = ROOT) -> int:
    """The physical cores, because a second thread on one core only slows a GEMM down."""
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    count = len({_read(root, topology.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    quota = _read(root, "sys/fs/cgroup/cpu.max").split() or [
        _read(root, f"sys/fs/cgroup/cpu/cpu.cfs_{name}_us") for name in ("quota", "period")
    ]
    if quota[0].isdigit():
        return max(1, min(count, int(quota[0]) // int(quota[1])))
    return count


def numa_nodes(root: Path = ROOT) -> int:
    return max(1, len(list(root.glob("sys/devices/system/node/node[0-9]*"))))


def available_memory(root: Path = ROOT) -> int:
    available = _field(_read(root, "proc/meminfo"), "MemAvailable:") * 1024
    for folder, limit_file, held in (
        ("sys/fs/cgroup", "memory.max", "anon"),
        ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
    ):
        if (limit := _read(root, f"{folder}/{limit_file}")).isdigit():
            # The page cache counts towards the limit too, but the kernel frees it on demand.
            used = _field(_read(root, f"{folder}/memory.stat"), held)
            available = min(available, int(limit) - used)
    return available


def describe(root: Path = ROOT) -> dict[str, Any]:
    """The machine, for the record of a measurement. This opens no GPU."""
    cards = sorted(root.glob("sys/bus/pci/drivers/amdgpu/*:*"))
    gpus = [_read(card, "product_name") or f"AMD GPU {_read(card, 'device')}" for card in cards]
    cards = sorted(root.glob("proc/driver/nvidia/gpus/*"))
    gpus += [_named(_read(card, "information"), "Model") or "NVIDIA GPU" for card in cards]
    return {
        "cpu": _named(_read(root, "proc/cpuinfo"), "model name") or platform.machine(),
        "cores": cores(root),
        "memory_bytes": _field(_read(root, "proc/meminfo"), "MemTotal:") * 1024,
        "gpus": gpus,
    }


def gpu_driver(root: Path = ROOT) -> str | None:
    if nvidia := _read(root, "proc/driver/nvidia/version"):
        return nvidia.splitlines()[0]
    if (root / "sys/module/amdgpu").exists():
        # Only AMD's own package has a version. The driver that comes with Linux has none.
        return f"amdgpu {_read(root, 'sys/module/amdgpu/version') or 'of the kernel'}"
    return None


def closed_gpu_group(root: Path = ROOT) -> int | None:
    """The group that owns AMD's GPU driver, if this process is not allowed to open it."""
    driver = root / "dev/kfd"
    closed = driver.exists() and not os.access(driver, os.R_OK | os.W_OK)
    return driver.stat().st_gid if closed else None


def _read(root: Path, name: str) -> str:
    try:
        return (root / name).read_text().strip()
    except OSError:
        return ""


def _named(text: str, name: str) -> str:
    rows = (line.partition(":") for line in text.splitlines())
    return next((value.strip() for key, _, value in rows if key.strip() == name), "")


def _field(text: str, name: str) -> int:
    rows = (line.split() for line in text.splitlines())
    return next((int(row[1]) for row in rows if row[:1] == [name]), 0)
