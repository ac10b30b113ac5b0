"""The gateways of these parts, and the comparisons between two of them."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import httpx

from app.measure.client.counters import Counters
from app.measure.client.spec import LoadSpec
from app.measure.intervals import Ratio, mean_ratio
from app.workloads import Prompt
from benchmarks.paired.run import run, speed
from benchmarks.serving.measure import in_turn
from scripts import models
from testkit.process import ServerProcess, running

ADMIN_KEY = "the-benchmarks-admin-key"
_FLAGS = ["--max-model-len=1024", "--max-num-seqs=16", "--kv-cache-memory-bytes=2G"]
_SWAPS = 6


@contextlib.contextmanager
def gateway(model: str, log: Path, *flags: str) -> Iterator[ServerProcess]:
    models.download(model)
    command = [str(Path(sys.executable).with_name("draftgate")), "serve", model, *_FLAGS, *flags]
    environ = {k: v for k, v in os.environ.items() if not k.startswith("DRAFTGATE_")}
    environ["DRAFTGATE_ADMIN_KEY"] = ADMIN_KEY
    with running([*command, "--port={port}"], log, environ) as server:
        yield server


def compare(
    model: str, old: ServerProcess, new: ServerProcess, prompts: Sequence[Prompt], tokens: int
) -> Ratio:
    """Print and return the new gateway's decode speed ÷ the old one's, a request at a time."""
    ratios, counters = [], {old.url: Counters(), new.url: Counters()}
    for number, prompt in enumerate(prompts):
        load = LoadSpec(model, [prompt], tokens)
        results = {server.url: run(server, load) for server in in_turn([old, new], number)}
        ratios.append(speed(results[new.url]) / speed(results[old.url]))
        for url, result in results.items():
            counters[url] += result.counters or Counters()
    before, after = (one.tokens_per_step for one in counters.values())
    ratio = mean_ratio(ratios)
    print(
        f"  decode speed {ratio}, with {after:.2f} tokens a step against {before:.2f}", flush=True
    )
    return ratio


def longest_stall(server: ServerProcess, checkpoints: Sequence[str]) -> float:
    """Print and return the longest wait between two chunks of a stream, during several swaps."""
    body = {"prompt": "Once upon a time", "max_tokens": 900, "ignore_eos": True, "stream": True}
    arrivals: list[float] = []
    swaps, ended = [], threading.Event()

    def read() -> None:
        while not ended.is_set():
            with client.stream("POST", "/v1/completions", json=body) as response:
                for _ in response.iter_raw():
                    arrivals.append(time.monotonic())
                    if ended.is_set():
                        break

    client = httpx.Client(base_url=server.url, timeout=900, trust_env=False)
    with client, ThreadPoolExecutor(1) as thread:
        reading = thread.submit(read)
        try:
            for number in range(_SWAPS):
                time.sleep(2)
                began, swap = time.monotonic(), {"model": checkpoints[number % len(checkpoints)]}
                headers = {"x-api-key": ADMIN_KEY}
                client.put("/admin/drafter", json=swap, headers=headers).raise_for_status()
                swaps.append((began, time.monotonic()))
            time.sleep(2)
        finally:
            ended.set()
        reading.result()
    stalls = [
        max(after - before for before, after in pairwise(arrivals) if after > a and before < b)
        for a, b in swaps
    ]
    print(f"  a stream's stall in {_SWAPS} swaps: {min(stalls):.2f} to {max(stalls):.2f} s")
    return max(stalls)
