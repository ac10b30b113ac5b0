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
from ..verify.findings import Verification
from ..verify.render import describe_check, describe_lookup

# A stage is "skipped" if it needs a GPU that is not there, and "not run" after an interruption.
Verdict = Literal["passes", "fails", "inconclusive", "skipped", "not run"]

_PACKAGES = re.compile(r"draftgate|vllm.*|torch|.*triton.*|transformers|amd.aiter|flashinfer.*")
_SETTINGS = ("VLLM_", "HIP_", "ROCR_", "ROCM_", "HSA_", "CUDA_", "NCCL_", "TRITON_", "PYTORCH_")
_BANNER = re.compile(r"^Draftgate is ready at .*(?:\n  .*)*", re.M)
# Successful requests are dropped, or they would push a failure out of the log's tail.
_ROUTINE = re.compile(r'"(?:GET|POST|PUT) /\S* HTTP/[\d.]+" 200|\bstatus=200\b')
_TAIL_LINES, _LINE_LENGTH = 200, 2000

HIDDEN = "[hidden]"
_SECRET_NAME = re.compile(r"(?:KEY|TOKEN|SECRET|PASSW(?:OR)?D|CREDENTIALS?)(?:_|$)", re.I)
_SECRET_SHAPE = re.compile(
    r"\bhf_[A-Za-z0-9]{20,}"  # The hub's token, which may come from a file that we never read.
    r"|\b[0-9a-f]{32}\b"  # The keys that the launcher makes.
    r"|(?<=Bearer )[\w.~+/=-]+"
    r"|(?<=://)[^/\s@]+(?=@)"  # A URL's user and password.
    r"|(?:(?<=sig=)|(?<=signature=)|(?<=credential=)|(?<=token=))[\w%.~+/-]{8,}",
    re.I,
)
# A shorter value is a switch such as 1 or off, and hiding it would garble the logs.
_MIN_SECRET_LENGTH = 4


@dataclass(frozen=True)
class StageResult:
    verdict: Verdict
    message: str
    figures: Mapping[str, object] = field(default_factory=dict)
    seconds: float | None = None

    @classmethod
    def needs(cls, what: str) -> "StageResult":
        return cls("skipped", f"It did not run, because it needs {what}.")

    @classmethod
    def of(cls, verification: Verification, setting: str) -> "StageResult":
        checks = verification.checks
        if verification.verdict == "passes":
            accepted = sum(check.accepted_tokens or 0 for check in checks)
            verified = sum(check.verified_tokens or 0 for check in checks)
            message = (
                f"With {setting}, {len(checks)} checks found no change in the output. "
                f"Draft tokens accepted: {accepted:,.0f} of {verified:,.0f}."
            )
        else:
            worst = next(check for check in checks if check.verdict == verification.verdict)
            message = f"With {setting}, {worst.name}: {describe_check(worst)}"
        if verification.looked_up:
            message += f" {describe_lookup(verification.looked_up)}"
        return cls(verification.verdict, message, verification.model_dump(exclude_none=True))


@dataclass
class ProcessRecord:
    log: Path
    # Only for a server: the contents of its deployment file.
    deployment: Mapping[str, object] | None = None
    seconds_to_ready: float | None = None
    # If set, the log is reported only up to here.
    log_bytes: int | None = None


class Redactor:
    """Keeps keys and tokens out of the report, which is meant to be posted in public."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._secrets: set[str] = set()
        self.hide([value for name, value in environ.items() if _SECRET_NAME.search(name)])

    def hide(self, value: object) -> None:
        """Treat every string in `value` as a secret from now on."""
        if isinstance(value, Mapping | list | tuple):
            for item in value.values() if isinstance(value, Mapping) else value:
                self.hide(item)
        elif isinstance(value, str) and len(value.strip()) >= _MIN_SECRET_LENGTH:
            self._secrets.add(value.strip())

    def text(self, text: str) -> str:
        # The longest go first, since one secret may contain another.
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, HIDDEN)
        return _SECRET_SHAPE.sub(HIDDEN, text)

    def within(self, value: object) -> object:
        """Redact before `value` is serialised: JSON's escapes would disguise a secret."""
        if isinstance(value, Mapping):
            return {key: self.within(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.within(item) for item in value]
        return self.text(value) if isinstance(value, str) else value


class GpuTestReport:
    def __init__(self, path: Path, stages: Sequence[str], environ: Mapping[str, str]) -> None:
        self.path, self.redactor = path, Redactor(environ)
        self.stages = dict.fromkeys(stages, StageResult("not run", "The run was cut short."))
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

    def _describe(self, process: ProcessRecord) -> dict[str, object]:
        try:
            log = process.log.read_bytes()[: process.log_bytes].decode(errors="replace")
        except OSError:
            log = ""
        log = self.redactor.text(log)  # Cutting the lines first could leave half of a key.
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
