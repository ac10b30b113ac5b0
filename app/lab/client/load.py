"""Keep a fixed number of requests in flight until all are answered."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from ..bench.results import LoadResult
from ..workloads import Conversation, Prompt
from .counters import Counters
from .endpoint import Endpoint
from .stream import RequestFailed, Sample, timed_request


@dataclass(frozen=True)
class LoadSpec:
    model: str
    prompts: Sequence[Conversation]
    max_tokens: int
    temperature: float = 0
    chat: bool = True
    ignore_eos: bool = False
    # More fields for each prompt's request.
    extras: Sequence[Mapping[str, Any]] = ()
    # With a new salt, vLLM's prefix cache holds nothing from an earlier run.
    salt: str | None = None

    @classmethod
    def of(cls, model: str, prompts: Sequence[Prompt], max_tokens: int, **more: Any) -> "LoadSpec":
        extras = [prompt.extra for prompt in prompts]
        return cls(
            model, [prompt.messages for prompt in prompts], max_tokens, extras=extras, **more
        )

    @property
    def route(self) -> str:
        return "/chat/completions" if self.chat else "/completions"

    def bodies(self, count: int) -> list[dict[str, Any]]:
        """The first `count` requests. The prompts are cycled if there are fewer."""
        common: dict[str, Any] = {
            "model": self.model,
            "max_tokens": self.max_tokens,
            "temperature": self.temperature,
        }
        if self.ignore_eos:  # It is not in OpenAI's API, so other servers may refuse it.
            common["ignore_eos"] = True
        bodies = []
        for number in range(count):
            lap, place = divmod(number, len(self.prompts))
            body = common | self._input(self.prompts[place])
            if self.extras:
                body |= self.extras[place]
            if self.salt:
                body["cache_salt"] = f"{self.salt}-{lap}"
            bodies.append(body)
        return bodies

    def _input(self, prompt: Conversation) -> dict[str, Any]:
        return {"messages": prompt} if self.chat else {"prompt": prompt[0]["content"]}


Load = LoadSpec  # benchmarks/adaptive imports this name.


async def run_load(
    endpoint: Endpoint,
    load: LoadSpec,
    requests: int,
    concurrency: int,
    on_done: Callable[[], object] = lambda: None,
) -> LoadResult:
    url = endpoint.url + load.route
    waiting = enumerate(load.bodies(requests))
    answered: dict[int, Sample] = {}
    failures: list[str] = []

    async def work(client: httpx.AsyncClient) -> None:
        for number, body in waiting:
            try:
                answered[number] = await timed_request(client, url, body)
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
    samples = [answered[number] for number in sorted(answered)]
    return LoadResult(
        seconds, samples, failures, after - before if before and after else Counters()
    )
