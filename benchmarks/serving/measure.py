"""The benchmark's two parts. Each yields one row for each run of requests."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from app.config import load_deployment
from app.errors import DraftgateError
from app.measure.bench.results import summarise
from app.measure.client.endpoint import Endpoint
from app.measure.client.load import run_load
from app.measure.client.spec import LoadSpec
from app.utils import hardware
from app.workloads import load_workload
from scripts import models
from scripts.trial import PAIR
from testkit.process import ServerProcess
from testkit.servers import (
    GATEWAY,
    GATEWAY_DRAFTING,
    PEER,
    PEER_DRAFTING,
    PEER_THREADS_ONLY,
    ServerKind,
    ServerSetup,
)
from testkit.tiny_model import write_tiny_model

T = TypeVar("T")

WORKLOADS = ("math", "code", "chat")
WARM_UP = "warm-up"
BATCH = "16 at once"
STREAMS = "64 streams"
KEY = "benchmark-key"
FIXED_TOKENS = 3


@dataclass(frozen=True)
class Row:
    side: str
    load: str
    round: int
    tokens_per_second: float
    first_token_ms: float
    token_ms: float
    acceptance_rate: float | None
    tokens_per_step: float | None
    resident_mb: float
    front_end_ms: float


def pair_setup() -> ServerSetup:
    """What `make run` serves, at a fixed K, with the gateway's defaults spelt out as flags."""
    deployment = load_deployment(["--config", str(PAIR)], {})
    drafter = deployment.drafter
    flags = ["--dtype=bfloat16", "--enforce-eager", f"--kv-cache-memory-bytes={2 * hardware.GIB}"]
    return ServerSetup(str(deployment.model), str(drafter.model), FIXED_TOKENS, flags, {})


def pair(folder: Path, rounds: int, requests: int, max_tokens: int) -> Iterator[Row]:
    """A real target and draft model. One server at a time, since they do not all fit in memory."""
    setup = pair_setup()
    for name in (setup.model, setup.drafter):
        models.download(name)
    loads = {
        name: LoadSpec.of_messages(setup.model, load_workload(name), max_tokens)
        for name in WORKLOADS
    }
    # Without the prompts that are in the prefix cache by then.
    batch = LoadSpec.of_messages(setup.model, load_workload("chat")[requests:], max_tokens // 2)
    warm_up = LoadSpec.of_messages(
        setup.model, [[{"role": "user", "content": "Tell me a story."}]], 8
    )
    for number in range(rounds):
        sides = [PEER, GATEWAY_DRAFTING, GATEWAY, PEER_DRAFTING, PEER_THREADS_ONLY]
        for side in in_turn(sides, number):
            with setup.start(side, folder) as server:
                yield measure_run(server, side, WARM_UP, number, warm_up, 1, 1)
                if side.threads_only:  # Only its memory is compared.
                    continue
                for name, load in loads.items():
                    yield measure_run(server, side, name, number, load, requests, 1)
                if side.program == "draftgate" or number == 0:  # `vllm serve` can take 6 minutes.
                    yield measure_run(server, side, BATCH, number, batch, 16, 16)


def light_engine(folder: Path) -> tuple[ServerSetup, LoadSpec]:
    """A tiny model, so that the front end's share of the time is as large as it can be."""
    model = str(write_tiny_model(folder / "tiny"))
    # In float32 the gateway leaves vLLM's GEMM alone, so only the front ends differ.
    flags = ["--dtype=float32", "--enforce-eager", f"--kv-cache-memory-bytes={hardware.GIB // 8}"]
    # One thread for the engine, so that the front end and the client have the other cores.
    variables = {"OMP_NUM_THREADS": "1", "VLLM_API_KEY": KEY}
    setup = ServerSetup(model, model, FIXED_TOKENS, flags, variables)
    return setup, LoadSpec.of_messages(model, load_workload("chat"), 64)


def front_end(folder: Path, rounds: int, runs: int = 8) -> Iterator[Row]:
    """Both servers stay up, and take short runs in turn."""
    setup, load = light_engine(folder)
    for number in range(rounds):
        sides = in_turn([PEER_DRAFTING, GATEWAY_DRAFTING], number)
        with contextlib.ExitStack() as stack:
            servers = {side: stack.enter_context(setup.start(side, folder)) for side in sides}
            for side in sides:
                measure_run(
                    servers[side], side, WARM_UP, number, replace(load, max_tokens=16), 256, 64
                )
            for turn in range(runs):
                for side in in_turn(sides, turn):
                    yield measure_run(servers[side], side, STREAMS, number, load, 512, 64)


def in_turn(sides: Sequence[T], number: int) -> Sequence[T]:
    """Forwards, then backwards, so that a machine that drifts favours no server."""
    return sides[::-1] if number % 2 else sides


def measure_run(
    server: ServerProcess,
    side: ServerKind,
    name: str,
    number: int,
    load: LoadSpec,
    requests: int,
    concurrency: int,
) -> Row:
    before = server.front_end_seconds()
    run = asyncio.run(run_load(Endpoint(server.url, KEY), load, requests, concurrency))
    if run.failures:
        raise DraftgateError(f"A request to {side} failed: {run.failures[0]}. See {server.log}.")
    summary = summarise(concurrency, [run])
    return Row(
        side=str(side),
        load=name,
        round=number,
        tokens_per_second=run.tokens_per_second,
        first_token_ms=summary["time_to_first_token_ms"]["median"],
        token_ms=summary["time_per_token_ms"]["median"],
        acceptance_rate=summary["acceptance_rate"],
        tokens_per_step=summary["tokens_per_step"],
        resident_mb=server.resident_bytes() / 1e6,
        front_end_ms=1000 * (server.front_end_seconds() - before) / requests,
    )
