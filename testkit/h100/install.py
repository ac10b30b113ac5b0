"""Put vLLM's CUDA build and the mock's library under build/. That takes 9 GB, once."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
(IMAGE_VERSION,) = re.findall(r"(?m)^ARG VLLM_VERSION=(.+)", (ROOT / "Dockerfile.rocm").read_text())
_NCCL = (
    "CommGetAsyncError CommDestroy CommAbort CommFinalize GetUniqueId AllReduce GroupStart GroupEnd"
)


@dataclass(frozen=True)
class MockH100:
    # It has vLLM's CUDA build, and Draftgate.
    python: Path
    environ: dict[str, str]


def install() -> MockH100:
    """H100_VLLM names another release than the image's, and H100_PYTHON a Python that has one."""
    version, own = os.environ.get("H100_VLLM", IMAGE_VERSION), os.environ.get("H100_PYTHON")
    folder = ROOT / "build" / f"h100-{'own' if own else version}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        python = Path(own) if own else _install_vllm(folder / "python", version)
        library = _compile(python, folder / "lib")
    paths = filter(None, [str(HERE / "plugin"), os.environ.get("PYTHONPATH")])
    variables = {
        "PYTHONPATH": os.pathsep.join(paths),
        "LD_PRELOAD": str(library),
        "LD_LIBRARY_PATH": str(library.parent),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        # The mock's kernels must not enter the caches of a real GPU.
        "VLLM_CACHE_ROOT": str(folder / "cache/vllm"),
        "TRITON_CACHE_DIR": str(folder / "cache/triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "cache/inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "OMP_NUM_THREADS": "1",
        # These two would compile their kernels with nvcc.
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "VLLM_USE_DEEP_GEMM": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    left_out = ("DRAFTGATE_", "PYTHONDONTWRITEBYTECODE")
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(left_out)}
    return MockH100(python, inherited | variables)


def _install_vllm(folder: Path, version: str) -> Path:
    python = folder / "bin/python"
    if not python.with_name("draftgate").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip = [str(python), "-m", "pip", "install", "--quiet", "--no-compile"]
        subprocess.run([*pip, f"vllm=={version}", "--editable", ROOT], check=True)
    return python


def _compile(python: Path, folder: Path) -> Path:
    library, source = folder / "libcuda.so.1", HERE / "cuda.c"
    if library.exists() and library.stat().st_mtime > source.stat().st_mtime:
        return library
    folder.mkdir(exist_ok=True)
    find_torch = "import importlib.util as u; print(u.find_spec('torch').origin)"
    packages = Path(_output(python, "-c", find_torch).strip()).parent.parent
    cuda = packages / "nvidia/cu13"
    # NVIDIA's packages lack the folder crt/, which Triton's copy of the headers has.
    includes = [f"-I{cuda}/include", f"-I{packages}/triton/backends/nvidia/include"]
    _output("gcc", "-O1", "-fPIC", *includes, "-c", source, "-o", folder / "cuda.o")

    real = [cuda / f"lib/lib{name}.so.13" for name in ("cudart", "cublas", "cublasLt")]
    names = {name for name in _functions("-D", *real) if re.match("(__)?(cuda|cublas)", name)}
    names |= set(re.findall(r"\bcu[A-Z]\w+", (cuda / "include/cuda.h").read_text()))
    for bindings in (packages / "pynvml.py", *packages.glob("vllm/third_party/pynvml.py")):
        names |= set(re.findall(r'"(nvml[A-Z]\w+)"', bindings.read_text()))
    names |= {f"nccl{name}" for name in _NCCL.split()}
    others = sorted(names - _functions(folder / "cuda.o"))
    (folder / "others.c").write_text("".join(f"int {n}(void) {{ return 0; }}\n" for n in others))
    flags = ["-fPIC", "-shared", f"-Wl,-soname,{library.name}", "-ldl", "-lpthread"]
    _output("gcc", folder / "cuda.o", folder / "others.c", *flags, "-o", library)
    for alias in ("libcuda.so", "libnvidia-ml.so.1"):
        if not (folder / alias).exists():
            (folder / alias).symlink_to(library.name)
    return library


def _functions(*arguments: str | Path) -> set[str]:
    return set(re.findall(r" T (\w+)", _output("nm", "--defined-only", *arguments)))


def _output(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)
