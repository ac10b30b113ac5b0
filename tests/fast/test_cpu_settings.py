import os
import sys

import pytest

from app.cpu.environment import cpu_environment
from app.utils import hardware

TOPOLOGY = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
MEMINFO = {"proc/meminfo": "MemTotal: 900 kB\nMemAvailable: 500 kB\n"}


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({TOPOLOGY.format(n): f"{n % 4},{n % 4 + 4}" for n in range(8)}, 4),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        ({"sys/fs/cgroup/cpu.max": "250000 100000"}, 2),
        ({"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({f"sys/fs/cgroup/cpu/cpu.cfs_{k}_us": v for k, v in [("quota", "3"), ("period", "1")]}, 3),
    ],
)
def test_cores_are_physical_and_within_the_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert hardware.cores(tree(tmp_path, files)) == cores


@pytest.mark.parametrize(
    ("files", "available"),
    [
        ({"sys/fs/cgroup/memory.max": "max"}, 512_000),
        ({"sys/fs/cgroup/memory.max": "9000", "sys/fs/cgroup/memory.stat": "anon 2000"}, 7000),
        ({"sys/fs/cgroup/memory/memory.limit_in_bytes": "9000"}, 9000),
    ],
)
def test_memory_is_within_the_container_limit(tmp_path, files, available):
    assert hardware.available_memory(tree(tmp_path, MEMINFO | files)) == available


@pytest.fixture
def openmp(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(tree(tmp_path, {"lib/libiomp5.so": ""})))
    monkeypatch.setattr(hardware, "cores", lambda: 8)
    monkeypatch.setattr(hardware, "numa_nodes", lambda: 1)
    return str(tmp_path / "lib/libiomp5.so")


def test_the_workers_share_all_the_cores(openmp):
    chosen = cpu_environment({"LD_PRELOAD": "theirs.so"}, workers=2)
    assert (chosen["OMP_NUM_THREADS"], chosen["VLLM_CPU_OMP_THREADS_BIND"]) == ("4", "nobind")
    assert chosen["LD_PRELOAD"] == f"{openmp}:theirs.so"


def test_what_the_user_set_is_left_alone(openmp):
    assert "OMP_NUM_THREADS" not in cpu_environment({"OMP_NUM_THREADS": "3"})
    theirs = {
        "VLLM_CPU_OMP_THREADS_BIND": "0-3",
        "LD_PRELOAD": "libgomp.so.1",
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=0",
    }
    assert cpu_environment(theirs) == {}


def test_vllm_binds_the_threads_where_there_are_several_numa_nodes(openmp, monkeypatch):
    monkeypatch.setattr(hardware, "numa_nodes", lambda: 2)
    assert set(cpu_environment({})) == {"LD_PRELOAD", "GLIBC_TUNABLES"}
