"""The servers that are compared. Both get the same flags and the same CPU settings."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from types import SimpleNamespace

from app.cpu.environment import cpu_environment
from app.speculation.settings import HookSettings
from app.utils import hardware
from drafters.releases import installed_version
from testkit.process import ServerProcess, started

_THREADS = ("VLLM_CPU_OMP_THREADS_BIND", "OMP_NUM_THREADS", "LD_PRELOAD")


@dataclass(frozen=True)
class ServerKind:
    program: str
    drafts: bool
    # Without the gateway's other CPU settings: slower, and with one more process.
    threads_only: bool = False

    def __str__(self) -> str:
        name = f"{self.program} serve, {'with the drafter' if self.drafts else 'no drafter'}"
        return f"{name}, same threads and dtype only" if self.threads_only else name


PEER = ServerKind("vllm", drafts=False)
PEER_DRAFTING = ServerKind("vllm", drafts=True)
PEER_THREADS_ONLY = ServerKind("vllm", drafts=True, threads_only=True)
GATEWAY = ServerKind("draftgate", drafts=False)
GATEWAY_DRAFTING = ServerKind("draftgate", drafts=True)


@dataclass(frozen=True)
class ServerSetup:
    model: str
    drafter: str
    tokens: int | str
    flags: Sequence[str]
    variables: Mapping[str, str]

    @contextlib.contextmanager
    def start(self, side: ServerKind, folder: Path) -> Iterator[ServerProcess]:
        with self.launch(side, folder) as server:
            server.wait_for("/ready")
            yield server

    def launch(
        self, side: ServerKind, folder: Path
    ) -> contextlib.AbstractContextManager[ServerProcess]:
        command = [str(Path(sys.executable).with_name(side.program)), "serve", self.model]
        command += ["--host=127.0.0.1", "--port={port}", *self.flags]
        if side.drafts:
            command += ["--spec-method=draft_model", f"--spec-model={self.drafter}"]
            command += [f"--spec-tokens={self.tokens}"]
        environ = {k: v for k, v in os.environ.items() if not k.startswith("DRAFTGATE_")}
        environ |= self.variables
        if side.program == "vllm":  # The gateway chooses these itself.
            chosen = cpu_environment(environ)
            environ |= {k: v for k, v in chosen.items() if k in _THREADS or not side.threads_only}
            environ |= _version_lookup(folder)
        return started(command, log_of(side, folder), environ)


def log_of(side: ServerKind, folder: Path) -> Path:
    return folder / f"{re.sub('[, ]+', '-', str(side))}.log"


def describe_hardware() -> str:
    facts = hardware.describe()
    vectors = "AVX-512" if has_avx512() else "AVX2"
    return f"{facts['cpu']}, {facts['cores']} cores, {vectors}, vLLM {installed_version()}"


def same_kernel_flags() -> list[str]:
    """The flags that give `vllm serve` the gateway's GEMM patch, on a CPU that gets it.

    They also mend its sampler, which otherwise gives noise for a sampled request with a draft.
    """
    patches = ["cpu_sampler"] if has_avx512() else ["cpu_sampler", "cpu_gemm"]
    hooks = SimpleNamespace(additional_config={})
    HookSettings("vllm.v1.worker.cpu_worker.CPUWorker", worker_patches=patches).store(hooks)
    return [
        "--worker-cls=draftgate.speculation.worker.worker.Worker",
        f"--additional-config={json.dumps(hooks.additional_config)}",
    ]


def has_avx512() -> bool:
    return "avx512f" in Path("/proc/cpuinfo").read_text().split()


def _version_lookup(folder: Path) -> dict[str, str]:
    """The `vllm` command looks up a distribution named vllm, and the CPU build has another name."""
    with contextlib.suppress(PackageNotFoundError):
        version("vllm")
        return {}
    release = installed_version()
    record = folder / "path" / f"vllm-{release}+cpu.dist-info"
    record.mkdir(parents=True, exist_ok=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {release}+cpu\n")
    paths = filter(None, [str(record.parent.resolve()), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(paths)}
