"""Keep a fixed number of requests in flight until all are answered."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from app.errors import UsageError
from app.lab.counters import Counters
from app.lab.endpoint import Endpoint
from app.lab.results import Run
from app.lab.stream import RequestFailed, Sample, timed_request
from app.lab.workload import Conversation


@dataclass(frozen=True)
class Load:
    model: str
    prompts: Sequence[Conversation]
    max_tokens: int
    temperature: float = 0
    chat: bool = True
    ignore_eos: bool = False

    def bodies(self, count: int) -> list[dict[str, Any]]:
        """The first `count` requests. The prompts come round again if there are fewer."""
        common: dict[str, Any] = {
            "model": self.model,
            "max_tokens": self.max_tokens,
            "temperature": self.temperature,
        }
        if self.ignore_eos:  # Not OpenAI's, so only when asked for.
            common["ignore_eos"] = True
        prompts = itertools.islice(itertools.cycle(self.prompts), count)
        return [common | self._input(prompt) for prompt in prompts]

    def _input(self, prompt: Conversation) -> dict[str, Any]:
        if self.chat:
            return {"messages": prompt}
        if len(prompt) > 1 or not isinstance(prompt[0].get("content"), str):
            raise UsageError(
                "The workload holds conversations, and /v1/completions takes plain text. "
                "Use --endpoint chat."
            )
        return {"prompt": prompt[0]["content"]}


async def run_load(
    endpoint: Endpoint,
    load: Load,
    requests: int,
    concurrency: int,
    on_done: Callable[[], object] = lambda: None,
) -> Run:
    url = endpoint.url + ("/chat/completions" if load.chat else "/completions")
    waiting = iter(load.bodies(requests))
    samples: list[Sample] = []
    failures: list[str] = []

    async def work(client: httpx.AsyncClient) -> None:
        for body in waiting:
            try:
                samples.append(await timed_request(client, url, body))
            except RequestFailed as failure:
                failures.append(str(failure))
            on_done()

    before = await endpoint.counters()
    async with contextlib.AsyncExitStack() as stack:
        # A client each: one shared pool scans all its connections on every request.
        clients = [await stack.enter_async_context(endpoint.client()) for _ in range(concurrency)]
        started = time.perf_counter()
        await asyncio.gather(*map(work, clients))
        seconds = time.perf_counter() - started
    after = await endpoint.counters()
    return Run(seconds, samples, failures, after - before if before and after else Counters())
