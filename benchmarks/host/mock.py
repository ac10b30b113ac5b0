"""Draftgate with the lookup against `vllm serve`, on the mock H100, where the host sets the pace.

Both have Qwen3-8B's shape and DSpark at the same K. No draft is accepted there, so a step gives
each request one token.
"""

import argparse
import asyncio
import contextlib
import time
from pathlib import Path
from statistics import median

import httpx

from app.measure.gpu_test.offline import eight_b
from app.measure.intervals import mean_ratio
from benchmarks.serving.report import table
from testkit.h100.install import install
from testkit.process import started
from testkit.servers import describe_hardware

LEAST_RATIO = 0.85
# By the number of requests, the steps of one turn.
_STEPS = {1: 1000, 64: 600, 256: 120}
_TURNS = 8
_PROGRAMS = {"draftgate": ["--spec-lookup=request"], "vllm.entrypoints.cli.main": []}


def measure(args: argparse.Namespace, folder: Path) -> bool:
    mock, (target, drafter) = install(), eight_b.write_pair(folder.absolute())
    flags = [str(target), "--load-format=dummy", "--served-model-name=8b", "--max-model-len=4096"]
    flags += [f"--spec-model={drafter}", "--spec-method=dspark", f"--spec-tokens={eight_b.BLOCK}"]
    flags += ["--host=127.0.0.1", "--port={port}"]
    lines, met = [], True
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(
                started(
                    [mock.python, "-P", "-m", program, "serve", *flags, *own],
                    folder / f"h100-{program.partition('.')[0]}.log",
                    mock.environ,
                )
            )
            for program, own in _PROGRAMS.items()
        ]
        for server in servers:
            server.wait_for("/ready")
        for batch, steps in _STEPS.items():
            ours, stock = _in_turn([one.url for one in servers], batch, steps, args.waves * _TURNS)
            ratio = mean_ratio([b / a for a, b in zip(ours, stock, strict=True)])
            met &= ratio.value >= LEAST_RATIO
            lines.append((str(batch), f"{median(ours):.2f}", f"{median(stock):.2f}", str(ratio)))
    head = ("Requests", "Draftgate, ms a step", "`vllm serve`", "Steps a second ÷ `vllm serve`")
    print(f"{describe_hardware()}\n\n{table(head, lines)}\n")
    return met


def _in_turn(urls: list[str], batch: int, steps: int, turns: int) -> list[list[float]]:
    """Each server's milliseconds a step, in each turn but a first one that warms it up."""
    times: dict[str, list[float]] = {url: [] for url in urls}
    for turn in range(turns + 1):
        for url in urls[:: -1 if turn % 2 else 1]:
            times[url].append(1000 * asyncio.run(_seconds(url, batch, steps)) / steps)
    return [measured[1:] for measured in times.values()]


async def _seconds(url: str, batch: int, steps: int) -> float:
    """One request has all the prompts, so that they start together and the client stays idle."""
    prompts = [[2 + number] * 8 for number in range(batch)]
    body = {"model": "8b", "prompt": prompts, "max_tokens": steps, "temperature": 0}
    async with httpx.AsyncClient(timeout=600, trust_env=False) as client:
        began = time.perf_counter()
        (await client.post(f"{url}/v1/completions", json=body)).raise_for_status()
        return time.perf_counter() - began
