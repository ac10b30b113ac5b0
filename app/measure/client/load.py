"""Send requests, a fixed number at a time or on a schedule, until all are answered."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import httpx

from ..bench.results import LoadResult
from .arrivals import Arrivals
from .counters import Counters
from .endpoint import Endpoint
from .spec import LoadSpec, route_of
from .stream import RequestFailed, Sample, timed_request

_NO_HISTORY = "not sent, since the turn before it failed"


async def run_load(
    endpoint: Endpoint,
    load: LoadSpec,
    requests: int,
    pace: int | Arrivals,
    on_done: Callable[[], object] = lambda: None,
) -> LoadResult:
    """`pace` is the concurrency, or the requests' arrival times.

    Either way, a conversation's next turn waits for the answer to its last.
    """
    conversations = load.conversations(requests)
    before = await endpoint.counters()
    vllm = before is not None
    async with contextlib.AsyncExitStack() as stack:
        if isinstance(pace, Arrivals):
            run = _Run(endpoint, load, on_done, vllm)
            await run.on_schedule(conversations, pace.times)
        else:
            # Each has its own client, since a shared pool scans all connections on every request.
            clients = [await stack.enter_async_context(endpoint.client()) for _ in range(pace)]
            run, waiting = _Run(endpoint, load, on_done, vllm), iter(conversations)
            await asyncio.gather(*(run.in_turn(client, waiting) for client in clients))
        seconds = run.now()
    after = await endpoint.counters()
    samples = [run.answered[number] for number in sorted(run.answered)]
    counters = after - before if before and after else Counters()
    return LoadResult(seconds, samples, run.failures, counters)


@dataclass
class _Run:
    endpoint: Endpoint
    load: LoadSpec
    on_done: Callable[[], object]
    # Whether the server has vLLM's counters, and so takes its extensions of the API.
    vllm: bool
    started: float = field(default_factory=time.perf_counter)
    answered: dict[int, Sample] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    def now(self) -> float:
        return time.perf_counter() - self.started

    async def in_turn(self, client: httpx.AsyncClient, waiting: Iterator[list[int]]) -> None:
        for turns in waiting:
            history: list[dict[str, Any]] | None = []
            for number in turns:
                history = await self._send(client, number, history, self.now())

    async def on_schedule(self, conversations: list[list[int]], times: Sequence[float]) -> None:
        async def converse(turns: list[int]) -> None:
            history: list[dict[str, Any]] | None = []
            answered_at = 0.0
            for number in turns:
                await asyncio.sleep(times[number] - self.now())
                # The connection is new, since the server may close an idle one as it is reused.
                async with self.endpoint.client() as client:
                    due = max(times[number], answered_at)
                    history = await self._send(client, number, history, due)
                    answered_at = self.now()

        await asyncio.gather(*map(converse, conversations))

    async def _send(
        self,
        client: httpx.AsyncClient,
        number: int,
        history: list[dict[str, Any]] | None,
        due: float,
    ) -> list[dict[str, Any]] | None:
        """Return the conversation with this turn and its answer, or None if it failed."""
        try:
            if history is None and self.load.prompt(number).follows:
                raise RequestFailed(_NO_HISTORY)
            body = self.load.body(number, history or ())
            if self.vllm and body.get("tools"):
                # vLLM's tool parsers hold text back, which would lower the TPOT.
                # With the token ids, each step sends a chunk.
                body["return_token_ids"] = True
            # A client that falls behind must not hide the wait, so the TTFT counts from `due`.
            late = max(0, self.now() - due)
            sample = await timed_request(client, self.endpoint.url + route_of(body), body)
        except RequestFailed as failure:
            self.failures.append(str(failure))
            return None
        finally:
            self.on_done()
        waited = late + sample.first_token_seconds
        self.answered[number] = replace(sample, first_token_seconds=waited, due_seconds=due)
        return [*body.get("messages", ()), {"role": "assistant", "content": sample.text}]
