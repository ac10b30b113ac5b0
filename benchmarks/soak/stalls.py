"""What holds up streams and probes: large bodies, many of them, and a log that nobody reads."""

import contextlib
import os
import socket
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from threading import Event

import httpx

from benchmarks.soak.bodies import body_of, send
from benchmarks.soak.servers import MODEL
from testkit.fuzz.answers import session
from testkit.process import ServerProcess

_PATIENCE = 120


@dataclass
class Gaps:
    """The longest waits, in seconds."""

    stream: float = 0
    probe: float = 0
    # A new request also waits for vLLM's one thread that applies templates and tokenizes.
    first_token: float = 0


@contextlib.contextmanager
def watched(server: ServerProcess, patience: float = _PATIENCE) -> Iterator[Gaps]:
    """Time the gaps in a series of streams, and the health probe, while the block runs."""
    gaps, done = Gaps(), Event()
    request = {"model": MODEL, "prompt": "a", "max_tokens": 500, "ignore_eos": True, "stream": True}

    def chunks(client: httpx.Client) -> Iterator[object]:
        with client.stream("POST", "/v1/completions", json=request) as response:
            yield from response.raise_for_status().iter_raw()

    def probes(client: httpx.Client) -> Iterator[object]:
        time.sleep(0.02)
        yield client.get("/health").raise_for_status()

    def watch(name: str, events: Callable[[httpx.Client], Iterator[object]]) -> None:
        with httpx.Client(base_url=server.url, timeout=patience, trust_env=False) as client:
            while not done.is_set():
                last = time.perf_counter()
                for number, _ in enumerate(events(client)):
                    field = "first_token" if name == "stream" and not number else name
                    gap, last = time.perf_counter() - last, time.perf_counter()
                    setattr(gaps, field, max(getattr(gaps, field), round(gap, 2)))

    with ThreadPoolExecutor() as pool:
        watchers = [pool.submit(watch, "stream", chunks), pool.submit(watch, "probe", probes)]
        try:
            yield gaps
        finally:
            done.set()
    for watcher in watchers:
        watcher.result()


def send_at_once(url: str, kind: str, count: int) -> Counter[int]:
    """Run this in another process than `watched`, or they would share the GIL."""
    route, body = body_of(kind)
    with ThreadPoolExecutor(count) as pool:
        return Counter(pool.map(lambda _: send(url, route, body), range(count)))


@contextlib.contextmanager
def stalled_uploads(server: ServerProcess, count: int) -> Iterator[int]:
    """Uploads that hold back their last byte. Yields how many the server still waits for."""
    route, body = body_of("served, with padding")
    head = f"POST {route} HTTP/1.1\r\nhost: a\r\ncontent-length: {len(body)}\r\n\r\n".encode()
    with contextlib.ExitStack() as stack:
        held = 0
        for _ in range(count):
            address = ("127.0.0.1", httpx.URL(server.url).port or 0)
            connection = stack.enter_context(socket.create_connection(address, _PATIENCE))
            connection.sendall(head + body[:-1])
            connection.settimeout(0.2)
            try:
                connection.recv(1)
            except TimeoutError:
                held += 1
        yield held


@contextlib.contextmanager
def reader_that_can_stop(pipe: Path) -> Iterator[Callable[[], None]]:
    """Read a named pipe. This yields a function that kills the reader and leaves the pipe open."""
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDWR)), pipe.with_suffix(".read").open("wb") as copy:
        cat = subprocess.Popen(["cat", pipe], stdout=copy)
        try:
            yield cat.kill
        finally:
            cat.kill()
            cat.wait()


async def probe_often(url: str, count: int) -> Counter[int]:
    """Each probe makes the server write a line of log."""
    statuses: Counter[int] = Counter()
    async with session(url, 10) as client:
        for _ in range(count):
            async with client.get("/health") as response:
                statuses[response.status] += 1
    return statuses
