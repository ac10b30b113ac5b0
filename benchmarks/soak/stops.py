"""SIGTERM to the server, or SIGKILL to its engine, while streams are running."""

import asyncio
import contextlib
import random
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import aiohttp
import psutil

from benchmarks.soak.servers import MODEL
from testkit.fuzz.answers import plain_request, read, session
from testkit.process import ServerProcess, leftovers

STREAMS = 16
PATIENCE = 30


@dataclass(frozen=True)
class StopOutcome:
    # The outcomes of the streams that were running when the signal was sent.
    streams: dict[str, int]
    clients_seconds: float
    probe_seconds: float
    exit_seconds: float
    exit_code: int | None
    leftovers: list[str]


def terminate(server: ServerProcess, seed: int) -> StopOutcome:
    return _stop(server, lambda: server.process.send_signal(signal.SIGTERM), "/ready", seed)


def kill_engine(server: ServerProcess, seed: int) -> StopOutcome:
    return _stop(server, server.engine_core().kill, "/health", seed)


def _stop(server: ServerProcess, act: Callable[[], None], probe: str, seed: int) -> StopOutcome:
    children = psutil.Process(server.process.pid).children(recursive=True)
    streams, sent, clients, probed = asyncio.run(_under_load(server.url, act, probe, seed))
    with contextlib.suppress(subprocess.TimeoutExpired):
        server.process.wait(PATIENCE)
    ended = time.monotonic()
    time.sleep(1)
    return StopOutcome(
        streams=dict(streams),
        clients_seconds=round(clients - sent, 2),
        probe_seconds=round(probed - sent, 2),
        exit_seconds=round(ended - sent, 2),
        exit_code=server.process.poll(),
        leftovers=leftovers(children),
    )


async def _under_load(
    url: str, act: Callable[[], None], probe: str, seed: int
) -> tuple[Counter[str], float, float, float]:
    chance = random.Random(seed)
    streams: Counter[str] = Counter()
    signalled, begun = asyncio.Event(), asyncio.Semaphore(0)

    async def stream(client: aiohttp.ClientSession) -> str:
        route = chance.choice(["/v1/completions", "/v1/chat/completions"])
        body = plain_request(route, MODEL, "abc", chance.randint(200, 450))
        body |= {"stream": True, "temperature": 0}
        async with client.post(route, json=body) as response:
            begun.release()
            try:
                answer = await read(response)
            except aiohttp.ClientError:
                return "cut"
        if answer.status != 200:
            return "refused"
        if answer.complete and '"finish_reason":"length"' in answer.text:
            return "completed"
        return "ended in an error" if answer.error_event else "cut"

    async def work(client: aiohttp.ClientSession) -> None:
        while not signalled.is_set():
            try:
                outcome = await stream(client)
            except TimeoutError:
                outcome = "hung"
            except aiohttp.ClientError:
                outcome = "refused"
        streams[outcome] += 1

    async def watch(client: aiohttp.ClientSession) -> float:
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(PATIENCE):
                # `vllm serve` has no /ready, so there it counts from when it stops listening.
                while (await read(await client.get(probe))).status in (200, 404):  # noqa: ASYNC110
                    await asyncio.sleep(0.02)
        return time.monotonic()

    async with session(url, PATIENCE) as client:
        working = asyncio.gather(*(work(client) for _ in range(STREAMS)))
        for _ in range(STREAMS):
            await asyncio.wait_for(begun.acquire(), PATIENCE)
        await asyncio.sleep(chance.uniform(0, 2))
        act()
        sent = time.monotonic()
        signalled.set()
        watching = asyncio.create_task(watch(client))
        await working
        return streams, sent, time.monotonic(), await watching
