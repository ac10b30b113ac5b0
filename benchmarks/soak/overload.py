"""Mixed requests at ten times the queue's limit, a tenth of which disconnect."""

import asyncio
import random
import time
from collections import Counter
from dataclasses import dataclass
from statistics import quantiles
from typing import Any

import aiohttp
import psutil

from benchmarks.soak.servers import MODEL
from testkit.fuzz.answers import SECRET, Answer, plain_request, post, read, session
from testkit.process import ServerProcess

QUEUE = 32
CLIENTS = 10 * QUEUE
_ROUTES = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")
_WARM_UP = 200


@dataclass(frozen=True)
class Overload:
    outcomes: dict[str, int]
    refusal_ms: dict[str, float]
    running_after: float
    growth_mb: float
    seconds: float


def _mixed(chance: random.Random) -> tuple[str, dict[str, Any]]:
    route = chance.choice(_ROUTES)
    text = SECRET + "".join(chance.choices("abc ", k=chance.randint(1, 200)))
    body = plain_request(route, MODEL, text, chance.randint(1, 48))
    body |= {"stream": chance.random() < 0.5, "temperature": chance.choice([0, 0.7])}
    if "completions" in route and body["temperature"]:
        body["n"] = chance.choice([1, 1, 3])
    return route, body


def _outcome(answer: Answer) -> str:
    if answer.complete:
        return "completed"
    if answer.status == 200:
        return "broken stream"
    if answer.status == 503:
        return "refused" if answer.fault is None else "refused, with no Retry-After"
    return f"status {answer.status}"


async def _leave(client: aiohttp.ClientSession, route: str, body: dict[str, Any]) -> None:
    """Disconnect after a stream's first chunk, or 50 ms into a long answer."""
    body |= {"max_output_tokens" if route == "/v1/responses" else "max_tokens": 250}
    try:
        async with (
            asyncio.timeout(None if body["stream"] else 0.05),
            client.post(route, json=body) as response,
        ):
            await response.content.readany()
            response.close()
    except TimeoutError:
        return


async def _send(url: str, count: int, clients: int, seed: int) -> tuple[Counter[str], list[float]]:
    chance, numbers = random.Random(seed), iter(range(count))
    outcomes: Counter[str] = Counter()
    refusals = []

    async def one(client: aiohttp.ClientSession, number: int) -> str:
        route, body = _mixed(chance)
        if number % 10 == 0:
            await _leave(client, route, body)
            return "disconnected"
        started = time.perf_counter()
        answer = await post(client, route, body)
        if answer.status == 503:
            refusals.append(1000 * (time.perf_counter() - started))
            await asyncio.sleep(chance.uniform(0.5, 1.5))  # As Retry-After asks, with jitter.
        return _outcome(answer)

    async def work(client: aiohttp.ClientSession) -> None:
        for number in numbers:
            try:
                outcomes[await one(client, number)] += 1
            except TimeoutError:
                outcomes["hung"] += 1
            except aiohttp.ClientError:
                outcomes["connection lost"] += 1

    async with session(url) as client:
        await asyncio.gather(*(work(client) for _ in range(clients)))
    return outcomes, refusals


async def running_count(url: str) -> float:
    """What is left in the engine and in the gateway's queue, once they have had 10 s to empty."""
    names = ("vllm:num_requests_running{", "vllm:num_requests_waiting{", "draftgate_queue_length{")
    async with session(url) as client:
        for _ in range(100):
            async with client.get("/metrics") as response:
                lines = (await read(response)).text.splitlines()
            count = sum(float(line.split()[-1]) for line in lines if line.startswith(names))
            if not count:
                break
            await asyncio.sleep(0.1)
    return count


def overload(server: ServerProcess, count: int) -> Overload:
    front_end = psutil.Process(server.process.pid)
    asyncio.run(_send(server.url, _WARM_UP, 8, seed=0))  # Each route loads code at its first use.
    before, started = front_end.memory_info().rss, time.monotonic()
    outcomes, refusals = asyncio.run(_send(server.url, count, CLIENTS, seed=1))
    seconds = time.monotonic() - started
    cuts = quantiles(refusals, n=100) if len(refusals) > 1 else []
    return Overload(
        outcomes=dict(outcomes),
        refusal_ms={"median": round(cuts[49]), "p99": round(cuts[98])} if cuts else {},
        running_after=asyncio.run(running_count(server.url)),
        growth_mb=round((front_end.memory_info().rss - before) / 1e6, 1),
        seconds=round(seconds),
    )
