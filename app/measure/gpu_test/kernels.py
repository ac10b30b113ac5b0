"""The stages that need only torch and Triton. A fault in a kernel ends only its own process."""

import asyncio
import json
import sys
from collections.abc import Mapping
from typing import Any

from ...errors import DraftgateError
from ...utils import hardware
from .harness import Harness
from .report import StageResult

REQUESTS, TOKENS, MAX_MICROSECONDS = 256, 32_000, 100
_GPU_STEPS, _INTERPRETED_STEPS = 2000, 30
_TIMEOUT_SECONDS = 900
_SELFTEST = "draftgate.speculation.lookup.kernels.selftest"


class Kernels:
    def __init__(self, harness: Harness) -> None:
        self.harness, self.report = harness, harness.report

    async def run(self) -> None:
        await self.harness.run("kernels", self.parity)
        await self.harness.run("graph", self.graph)
        await self.harness.run("timing", self.timing)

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
                "fails", f"This machine has {cards[0]}, but torch is built for a CPU. {hint}"
            )
        return StageResult("skipped", "There is no GPU, so the other stages run on the CPU.")

    async def parity(self) -> StageResult:
        gpu = self.report.has_gpu
        covered = await self._run("parity", _GPU_STEPS if gpu else _INTERPRETED_STEPS)
        return _compared(covered, "on the GPU" if gpu else "in Triton's interpreter")

    async def graph(self) -> StageResult:
        if not self.report.has_gpu:
            return StageResult.needs("a GPU")
        covered = await self._run("graph", _GPU_STEPS)
        return _compared(covered, f"in {covered['replays']} replays of {covered['graphs']} graphs")

    async def timing(self) -> StageResult:
        if not self.report.has_gpu:
            return StageResult.needs("a GPU")
        times = await self._run("timing", REQUESTS, TOKENS)
        message = (
            f"A step of {REQUESTS} requests of {TOKENS:,} tokens takes {times['median_us']:.0f} µs "
            f"on the GPU, where it should be under {MAX_MICROSECONDS}."
        )
        verdict = times["median_us"] < MAX_MICROSECONDS
        return StageResult("passes" if verdict else "fails", message, times)

    async def _run(self, part: str, *sizes: int) -> dict[str, Any]:
        log = self.harness.add_process(part).log
        command = [sys.executable, "-P", "-m", _SELFTEST, part, *map(str, sizes)]
        environ = {**self.harness.environ, "TRITON_INTERPRET": "0" if self.report.has_gpu else "1"}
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
        "passes", f"{drafts} drafts of the lookup match the reference, {where}.", covered
    )
