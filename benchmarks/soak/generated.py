"""Generated requests: from the OpenAPI document, and from sampling options in mixed batches."""

import asyncio
import json
import random
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import httpx
import hypothesis
import schemathesis
from hypothesis import strategies as st

from benchmarks.soak import options
from benchmarks.soak.answers import SECRET, Answer, plain_request, post, session

BATCH = 8


@dataclass
class Tally:
    statuses: Counter[int] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)

    def add(self, answer: Answer, request: object) -> None:
        self.statuses[answer.status] += 1
        if answer.fault:
            self.faults.append(f"{answer.fault}\n  for {ascii(request)[:1500]}")


def _examples(strategy: st.SearchStrategy[Any], count: int, seed: int) -> list[Any]:
    """Drawn first and sent later: a fault may end the engine, so nothing can be shrunk."""
    drawn = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategy)
    def draw(example: Any) -> None:
        drawn.append(example)

    draw()
    return drawn


def mixed_batches(url: str, model: str, count: int, seed: int) -> Tally:
    """Each batch also holds one plain greedy request, whose answer its neighbours must not change."""
    requests = _examples(options.request(model), count, seed)
    random.Random(seed).shuffle(requests)  # hypothesis draws runs of near twins.
    witness = plain_request("/v1/completions", model, "abab abab abab", 24) | {"temperature": 0}
    tally = Tally()

    async def send() -> None:
        async with session(url) as client:
            expected = _text(await post(client, "/v1/completions", witness))
            for start in range(0, len(requests), BATCH):
                batch = requests[start : start + BATCH]
                seen, *answers = await asyncio.gather(
                    *(post(client, *one) for one in [("/v1/completions", witness), *batch])
                )
                for answer, request in zip(answers, batch, strict=True):
                    tally.add(answer, request)
                if _text(seen) != expected:
                    tally.faults.append(f"a neighbour got {seen.text[:300]}\n  beside {batch!a}")
                if not seen.complete:
                    return

    asyncio.run(send())
    return tally


def _text(answer: Answer) -> str | None:
    return json.loads(answer.text)["choices"][0]["text"] if answer.complete else None


def from_openapi(url: str, model: str, count: int, seed: int) -> Tally:
    """Bodies that fit the document and bodies that break it, shared among the routes."""
    schema = schemathesis.openapi.from_url(f"{url}/openapi.json")
    operations = [result.ok() for result in schema.get_all_operations()]  # type: ignore[union-attr]
    with_body = sum(bool(operation.body) for operation in operations)
    modes = list(schemathesis.GenerationMode)
    chance, tally = random.Random(seed), Tally()
    with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
        for operation in operations:
            share = -(-count // (with_body * len(modes))) if operation.body else 2
            for mode in modes if operation.body else modes[:1]:
                for case in _examples(operation.as_strategy(generation_mode=mode), share, seed):
                    body = _deepened(case.body, operation.path, model, chance)
                    response = client.request(
                        case.method,
                        case.formatted_path,
                        params=case.query,
                        content=body if operation.body else None,
                        headers={"content-type": "application/json"},
                    )
                    streamed = "event-stream" in response.headers.get("content-type", "")
                    wait = response.headers.get("retry-after")
                    answer = Answer(response.status_code, response.text, streamed, wait)
                    tally.add(answer, (case.method, case.formatted_path, body))
    return tally


def _deepened(body: Any, route: str, model: str, chance: random.Random) -> bytes:
    """A random body seldom gets past the model's name. So most lend a few fields to a good one."""
    if isinstance(body, dict) and chance.random() < 0.75:
        lent = dict(chance.sample(list(body.items()), min(len(body), chance.randint(1, 3))))
        good = plain_request(route, model, SECRET, 8) | {"stream": chance.random() < 0.3}
        body = good | lent | {"model": model}
    return body if isinstance(body, bytes) else json.dumps(body, default=repr).encode()
