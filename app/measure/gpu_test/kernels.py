"""The stages that need only torch and Triton. A fault in a kernel ends only its own process."""

import asyncio
import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import DraftgateError
from ...utils import hardware
from .report import GpuTestReport, ProcessRecord, StageResult

REQUESTS, TOKENS, MAX_MICROSECONDS = 256, 32_000, 100
_GPU_STEPS, _INTERPRETED_STEPS = 2000, 30
_TIMEOUT_SECONDS = 900
_NEEDS_GPU = StageResult("skipped", "It did not run, because it needs a GPU.")


@dataclass(frozen=True)
class Kernels:
    report: GpuTestReport
    logs: Path
    environ: Mapping[str, str]

    async def device(self) -> StageResult:
        self.report.device = await self._run("device")
        if self.report.has_gpu:
            return StageResult("passes", f"torch sees {len(self.report.device['gpus'])} GPU(s).")
        if (group := hardware.closed_gpu_group()) is not None:
            hint = f"Join group {group}, or set RENDER_GID={group} for Compose."
            return StageResult("fails", f"This user may not open /dev/kfd. {hint}")
        if self.report.device["rocm"] or self.report.device["cuda"]:
            hint = "Check the driver, and that the container is given the device."
            return StageResult("fails", f"torch is built for a GPU, but sees none. {hint}")
        if cards := hardware.describe()["gpus"]:
            hint = "Run this in the environment of a vLLM that is built for the GPU."
            return StageResult(
                "fails", f"This machine has {cards[0]}, but torch is for a CPU. {hint}"
            )
        return StageResult("skipped", "There is no GPU, so the other stages run on the CPU.")

    async def parity(self) -> StageResult:
        gpu = self.report.has_gpu
        covered = await self._run("parity", _GPU_STEPS if gpu else _INTERPRETED_STEPS)
        return _compared(covered, "on the GPU" if gpu else "in Triton's interpreter")

    async def graph(self) -> StageResult:
        if not self.report.has_gpu:
            return _NEEDS_GPU
        covered = await self._run("graph", _GPU_STEPS)
        return _compared(covered, f"in {covered['replays']} replays of {covered['graphs']} graphs")

    async def timing(self) -> StageResult:
        if not self.report.has_gpu:
            return _NEEDS_GPU
        times = await self._run("timing", REQUESTS, TOKENS)
        message = (
            f"A step of {REQUESTS} requests of {TOKENS:,} tokens takes {times['median_us']:.0f} µs "
            f"on the GPU, where it should be under {MAX_MICROSECONDS}."
        )
        verdict = times["median_us"] < MAX_MICROSECONDS
        return StageResult("passes" if verdict else "fails", message, times)

    async def _run(self, part: str, *sizes: int) -> dict[str, Any]:
        log = self.logs / f"{part}.log"
        self.report.processes[part] = ProcessRecord(log)
        command = [
            sys.executable,
            "-P",
            "-m",
            "draftgate.speculation.lookup.kernels.selftest",
            part,
            *map(str, sizes),
        ]
        environ = {**self.environ, "TRITON_INTERPRET": "0" if self.report.has_gpu else "1"}
        with log.open("wb") as errors:
            process = await asyncio.create_subprocess_exec(
                *command, env=environ, stdout=asyncio.subprocess.PIPE, stderr=errors
            )
        try:
            printed, _ = await asyncio.wait_for(process.communicate(), _TIMEOUT_SECONDS)
        except TimeoutError:
            raise DraftgateError(f"It did not end in {_TIMEOUT_SECONDS} seconds.") from None
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        if process.returncode:
            last = log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise DraftgateError(f"Its process ended with status {process.returncode}. {last}")
        # The GPU's runtime may print to stdout too, so take the last line of JSON.
        return dict(json.loads([line for line in printed.splitlines() if line[:2] == b'{"'][-1]))


def _compared(covered: Mapping[str, int], where: str) -> StageResult:
    drafts = sum(count for name, count in covered.items() if name.startswith("text "))
    if not drafts:
        return StageResult("inconclusive", f"The lookup drafted nothing {where}.", covered)
    return StageResult(
        "passes", f"{drafts} looked-up drafts equal the reference's, {where}.", covered
    )
