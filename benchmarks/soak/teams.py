"""Named keys: what one key's flood costs another, and what 10,000 keys cost the front end."""

import asyncio
import itertools
import json
import random
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

import aiohttp
import httpx
import uvloop

from app.errors import DraftgateError
from app.keys.file import HASH_PREFIX, digest_of
from app.measure.intervals import Ratio, mean_ratio
from app.utils.files import write_text
from benchmarks.serving.measure import in_turn
from benchmarks.soak.servers import MODEL
from testkit.fuzz.answers import plain_request, read, session
from testkit.process import ServerProcess

MANY = 10_000
_ROUTE = "/v1/completions"
# A request has 84 + 16 tokens, so ten a second are this key's limit.
_LIMITS, _AT_LIMIT = "max_sequences=2 tokens_per_minute=60000", 10
_STEADY_RATE, _SECONDS = 10, 4
_ROOMY = "max_sequences=64 requests_per_minute=1000000 tokens_per_minute=100000000"
_CLIENTS = 64
_SCRAPE_SECONDS = 5  # As in deploy/prometheus/prometheus.yml. Each turn lasts as long.


@dataclass(frozen=True)
class Flood:
    other_key: dict[int, int]
    flooding_key: dict[str, dict[int, int]]
    first_token_ms: dict[str, float]
    first_token_ratio: Ratio


@dataclass(frozen=True)
class ManyKeys:
    requests_per_second: dict[str, float]
    front_end_ms: dict[str, float]
    scrape_mb: float
    throughput_ratio: dict[str, Ratio]


def flood_keys(pairs: int) -> str:
    names = ["spent", *(f"rested-{n}-{times}" for n in range(pairs) for times in (1, 10))]
    return "sk-steady name=steady\n" + "".join(f"sk-{n} name={n} {_LIMITS}\n" for n in names)


def _body(chance: random.Random, prompt: int, tokens: int) -> dict[str, object]:
    text = "".join(chance.choices("abcdef ", k=prompt))
    return plain_request(_ROUTE, MODEL, text, tokens) | {"stream": True, "temperature": 0}


async def _ask(client: aiohttp.ClientSession, name: str, body: object) -> tuple[int, float]:
    """The status, and the TTFT in seconds."""
    started = time.perf_counter()
    async with client.post(_ROUTE, json=body, headers={"x-api-key": f"sk-{name}"}) as response:
        first = await response.content.readany()
        seconds = time.perf_counter() - started
        answer = await read(response, first)
    return (500 if answer.status == 200 and not answer.complete else answer.status), seconds


def _offer(url: str, name: str, times: Sequence[float], seed: int) -> list[tuple[int, float]]:
    """Send a request at each of these times, whatever became of the others."""

    async def offer() -> list[tuple[int, float]]:
        chance, started, asked = random.Random(seed), time.monotonic(), []
        async with session(url) as client:
            for moment in times:
                await asyncio.sleep(started + moment - time.monotonic())
                asked.append(asyncio.create_task(_ask(client, name, _body(chance, 84, 16))))
            return await asyncio.gather(*asked)

    return asyncio.run(offer())


def _send_evenly(url: str, name: str, rate: int, seed: int) -> list[int]:
    """The statuses. It writes HTTP itself, as aiohttp would take as much CPU as the gateway."""
    chance, address = random.Random(seed), httpx.URL(url)
    head = f"POST {_ROUTE} HTTP/1.1\r\nhost: a\r\nx-api-key: sk-{name}\r\n"
    head += "content-type: application/json\r\ncontent-length: "
    bodies = [json.dumps(_body(chance, 84, 16)) for _ in range(rate * _SECONDS)]
    idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def send(body: str) -> int:
        opened = idle.pop(0) if idle else await asyncio.open_connection(address.host, address.port)
        reader, writer = opened
        writer.write(f"{head}{len(body)}\r\n\r\n{body}".encode())
        start = await reader.readuntil(b"\r\n\r\n")
        length = re.search(rb"content-length: (\d+)", start)
        await (reader.readexactly(int(length[1])) if length else reader.readuntil(b"\n0\r\n\r\n"))
        idle.append(opened)
        return int(start.split()[1])

    async def send_all() -> list[int]:
        started, sent = time.monotonic(), []
        for number, body in enumerate(bodies):
            await asyncio.sleep(started + number / rate - time.monotonic())
            sent.append(asyncio.create_task(send(body)))
        statuses = await asyncio.gather(*sent)
        for _, writer in idle:
            writer.close()
        return statuses

    return uvloop.run(send_all())


async def _spend(url: str) -> None:
    """Use up the minute's tokens, which a key that has rested may take all at once."""
    chance = random.Random(0)
    async with session(url) as client:
        for _ in range(10_000):
            if (await _ask(client, "spent", _body(chance, 400, 1)))[0] == 429:
                return
    raise DraftgateError("The key was never limited, so there is no flood to measure.")


def flood(server: ServerProcess, sender: Executor, pairs: int, *, rested: bool) -> Flood:
    """`sender` is another process, so that sending the flood does not delay the client's clock."""
    _offer(server.url, "steady", [0.0] * 8, seed=0)
    if not rested:
        asyncio.run(_spend(server.url))
    other: Counter[int] = Counter()
    flooding: dict[int, Counter[int]] = {1: Counter(), 10: Counter()}
    waits: dict[int, list[float]] = {1: [], 10: []}
    for pair in range(pairs):
        chance = random.Random(pair)
        arrivals = sorted(chance.uniform(0, _SECONDS) for _ in range(_STEADY_RATE * _SECONDS))
        for times in in_turn((1, 10), pair):
            rate, name = times * _AT_LIMIT, f"rested-{pair}-{times}" if rested else "spent"
            sent = sender.submit(_send_evenly, server.url, name, rate, chance.getrandbits(32))
            answers = _offer(server.url, "steady", arrivals, chance.getrandbits(32))
            other.update(status for status, _ in answers)
            flooding[times].update(sent.result())
            waits[times].append(median(seconds for _, seconds in answers))
    return Flood(
        other_key=dict(other),
        flooding_key={f"{times}x": dict(statuses) for times, statuses in flooding.items()},
        first_token_ms={f"{n}x": round(1000 * fmean(some), 1) for n, some in waits.items()},
        first_token_ratio=mean_ratio([b / a for a, b in zip(waits[1], waits[10], strict=True)]),
    )


async def _serve(url: str, names: Iterator[str], scraper: str | None) -> int:
    """One request for each name, beside one scrape with `scraper`'s key. Returns their number."""
    chance, count = random.Random(0), itertools.count()

    async def work(client: aiohttp.ClientSession) -> None:
        for name in names:
            if (status := (await _ask(client, name, _body(chance, 8, 4)))[0]) != 200:
                raise DraftgateError(f"A request got status {status}, so the result is not valid.")
            next(count)

    async def scrape(client: aiohttp.ClientSession) -> None:
        if scraper:
            headers = {"x-api-key": f"sk-{scraper}"}
            async with client.get("/metrics", headers=headers, raise_for_status=True) as response:
                await response.read()

    async with session(url) as client:
        await asyncio.gather(scrape(client), *(work(client) for _ in range(_CLIENTS)))
    return next(count)


def _until(end: float, names: Iterator[str]) -> Iterator[str]:
    while time.perf_counter() < end:
        yield next(names)


def _load(server: ServerProcess, path: Path, text: str, name: str) -> None:
    if path.read_text() != text:
        write_text(path, text)
    with httpx.Client(trust_env=False, verify=False, headers={"x-api-key": f"sk-{name}"}) as client:
        for _ in range(100):
            if client.get(f"{server.url}/v1/models").is_success:
                return
            time.sleep(0.05)
    raise DraftgateError(f"The key file was not loaded within 5 s. See {server.log}.")


def _key_file(side: str, words: str) -> tuple[str, list[str]]:
    """A key file's text, and its keys for `_ask`. All files have the same names, but other keys."""
    keys = [f"{side}-{number}" for number in range(MANY)]
    hashes = (digest_of(f"sk-{key}").hex() for key in keys)
    return "".join(f"{HASH_PREFIX}{h} name=team-{n} {words}\n" for n, h in enumerate(hashes)), keys


def many_keys(server: ServerProcess, path: Path, rounds: int) -> ManyKeys:
    """One gateway loads each file in turn, because two starts differ more than the files do.

    The series of all the names outlast their file, so the turns with one key are not scraped.
    """
    files = {
        "named": _key_file("named", ""),
        "one": ("sk-only", ["only"]),
        "limited": _key_file("limited", _ROOMY),
    }
    callers = {side: itertools.cycle(keys) for side, (_, keys) in files.items()}
    text, keys = files["limited"]
    _load(server, path, text, keys[0])
    asyncio.run(_serve(server.url, iter(keys), None))  # Each name gets its series.
    headers = {"x-api-key": f"sk-{keys[0]}"}  # With no key, a scrape has none of those series.
    scrape = httpx.get(f"{server.url}/metrics", headers=headers, trust_env=False).content
    speeds: dict[str, list[float]] = {side: [] for side in files}
    costs: dict[str, list[float]] = {side: [] for side in files}
    for number in range(rounds):
        for side in in_turn(list(files), number):
            text, keys = files[side]
            _load(server, path, text, keys[0])
            before, started = server.front_end_seconds(), time.perf_counter()
            turn = _until(started + _SCRAPE_SECONDS, callers[side])
            count = asyncio.run(_serve(server.url, turn, None if side == "one" else keys[0]))
            speeds[side].append(count / (time.perf_counter() - started))
            costs[side].append(1000 * (server.front_end_seconds() - before) / count)
    return ManyKeys(
        requests_per_second={side: round(fmean(some), 1) for side, some in speeds.items()},
        front_end_ms={side: round(fmean(some), 3) for side, some in costs.items()},
        scrape_mb=round(len(scrape) / 1e6, 1),
        throughput_ratio={
            side: mean_ratio([b / a for a, b in zip(speeds["one"], speeds[side], strict=True)])
            for side in ("named", "limited")
        },
    )
