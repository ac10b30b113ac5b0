"""The environment in which vLLM's engine is fastest on a CPU. This module needs no vLLM."""

import sys
from collections.abc import Mapping
from pathlib import Path

from ..utils import hardware


def cpu_environment(environ: Mapping[str, str], workers: int = 1) -> dict[str, str]:
    """The variables to add to `environ`. What the user has set is left alone."""
    chosen = {}
    # With several NUMA nodes, vLLM's own binding of a worker to each node is the better one.
    if (
        hardware.numa_nodes() == 1
        and environ.get("VLLM_CPU_OMP_THREADS_BIND", "nobind") == "nobind"
    ):
        defaults = {
            # vLLM would set a core aside for its scheduler: half of a two-core machine.
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "OMP_NUM_THREADS": str(max(1, hardware.cores() // workers)),
            # The model then runs in the scheduler's process, which would otherwise busy-wait.
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        }
        chosen = {name: value for name, value in defaults.items() if name not in environ}

    preloaded = environ.get("LD_PRELOAD", "")
    intel_openmp = Path(sys.prefix, "lib", "libiomp5.so")
    # The loader splits LD_PRELOAD at spaces and colons, and has no way to escape them.
    loadable = intel_openmp.exists() and not set(str(intel_openmp)) & set(" :")
    if loadable and not any(name in preloaded for name in ("libiomp", "libomp", "libgomp")):
        chosen["LD_PRELOAD"] = f"{intel_openmp}:{preloaded}".rstrip(":")

    # Every step streams all the weights through the TLB, so put them in huge pages.
    tunables = environ.get("GLIBC_TUNABLES", "")
    if "glibc.malloc.hugetlb" not in tunables:
        chosen["GLIBC_TUNABLES"] = f"{tunables}:glibc.malloc.hugetlb=1".lstrip(":")
    return chosen
