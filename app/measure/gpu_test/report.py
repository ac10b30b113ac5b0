"""The file that `gpu-test` writes: the machine, each stage's verdict, and each process's log."""

import json
import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from ...utils import hardware
from ...utils.files import write_text
from ...utils.text import printable
from .redaction import Redactor

# "skipped" is for what needs a GPU where there is none. "not run" is for a run that was cut short.
Verdict = Literal["passes", "fails", "inconclusive", "skipped", "not run"]

_PACKAGES = re.compile(r"draftgate|vllm.*|torch|.*triton.*|transformers|amd.aiter|flashinfer.*")
_SETTINGS = ("VLLM_", "HIP_", "ROCR_", "ROCM_", "HSA_", "CUDA_", "NCCL_", "TRITON_", "PYTORCH_")
_BANNER = re.compile(r"^Draftgate is ready at .*(?:\n  .*)*", re.M)
# Successful requests are dropped, or they would push a failure out of the log's tail.
_ROUTINE = re.compile(r'"(?:GET|POST|PUT) /\S* HTTP/[\d.]+" 200|\bstatus=200\b')
_TAIL_LINES, _LINE_LENGTH = 200, 2000


@dataclass(frozen=True)
class StageResult:
    verdict: Verdict
    message: str
    figures: Mapping[str, Any] = field(default_factory=dict)
    seconds: float | None = None


@dataclass
class ProcessRecord:
    log: Path
    # Only for a server: the contents of its deployment file.
    deployment: Mapping[str, Any] | None = None
    seconds_to_ready: float | None = None
    # If set, the log is reported only up to here.
    log_bytes: int | None = None


class GpuTestReport:
    def __init__(
        self, path: Path, stages: Sequence[str], environ: Mapping[str, str], redactor: Redactor
    ) -> None:
        self.path, self.redactor = path, redactor
        self.stages = dict.fromkeys(
            stages, StageResult("not run", "The run ended before this did.")
        )
        self.processes: dict[str, ProcessRecord] = {}
        # The GPUs and the build, as torch reports them.
        self.device: dict[str, Any] = {}
        self._about = {
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "versions": _versions(),
            "hardware": hardware.describe(),
            "environment": {k: v for k, v in sorted(environ.items()) if k.startswith(_SETTINGS)},
        }

    @property
    def has_gpu(self) -> bool:
        return bool(self.device.get("gpus"))

    @property
    def passes(self) -> bool:
        verdicts = {result.verdict for result in self.stages.values()}
        return verdicts - {"skipped"} == {"passes"}

    def write(self) -> None:
        contents = {
            "version": 1,
            "passes": self.passes,
            "summary": list(self.lines()),
            **self._about,
            "device": self.device,
            "stages": {name: asdict(result) for name, result in self.stages.items()},
            "processes": {name: self._describe(one) for name, one in self.processes.items()},
        }
        write_text(self.path, json.dumps(self.redactor.within(contents), indent=2) + "\n")

    def lines(self) -> Iterator[str]:
        yield from map(self.line, self.stages)
        verdict = "It passes" if self.passes else "It does not pass"
        names = sorted({gpu["name"] for gpu in self.device.get("gpus", ())})
        yield f"{verdict} on {', '.join(names)}." if names else f"{verdict}. No GPU was tested."

    def line(self, stage: str) -> str:
        result = self.stages[stage]
        return printable(self.redactor.text(f"{result.verdict:<14}{stage}: {result.message}"))

    def _describe(self, process: ProcessRecord) -> dict[str, Any]:
        try:
            log = process.log.read_bytes()[: process.log_bytes].decode(errors="replace")
        except OSError:
            log = ""
        log = self.redactor.text(log)  # Before the lines are cut, which could leave half of a key.
        banner = _BANNER.search(log)
        lines = [line[:_LINE_LENGTH] for line in log.splitlines() if not _ROUTINE.search(line)]
        described = {
            "deployment": process.deployment,
            "seconds_to_ready": process.seconds_to_ready,
            "banner": banner and banner[0].splitlines(),
            "log_tail": lines[-_TAIL_LINES:],
        }
        return {name: value for name, value in described.items() if value is not None}


def _versions() -> dict[str, str | None]:
    names = {str(one.name).lower() for one in metadata.distributions()}
    return {
        **{name: metadata.version(name) for name in sorted(filter(_PACKAGES.fullmatch, names))},
        "python": platform.python_version(),
        "system": platform.platform(),
        "driver": hardware.gpu_driver(),
    }
