"""Generated requests: from the OpenAPI document, and from sampling options in mixed batches."""

import asyncio
import contextlib
import itertools
import json
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import hypothesis
import schemathesis
from hypothesis import strategies as st

from testkit.fuzz import options
from testkit.fuzz.answers import SECRET, Answer, plain_request, post, read, session

BATCH = 8
_USES = 4  # Of each generated body: once as it is, and then for its fields.
_COMPLETIONS = "/v1/completions"


@dataclass
class FuzzResults:
    statuses: Counter[int] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)

    def add(self, answer: Answer, request: object) -> None:
        self.statuses[answer.status] += 1
        if answer.fault:
            self.faults.append(f"{answer.fault}\n  for {ascii(request)[:1500]}")

    @contextlib.contextmanager
    def until_the_server_is_gone(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, TimeoutError) as error:
            self.faults.append(f"the server stopped answering: {error!r}")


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


def mixed_batches(url: str, model: str, count: int, seed: int) -> FuzzResults:
    """Each batch also holds a greedy request, whose answer the others must not change."""
    requests = _examples(options.request(model), count, seed)
    random.Random(seed).shuffle(requests)  # hypothesis draws runs of near twins.
    plain = plain_request(_COMPLETIONS, model, "abab abab abab", 24) | {"temperature": 0}
    witnesses = [
        plain,
        plain | {"logprobs": 2},
        plain | {"structured_outputs": {"regex": "[a-f]+"}},
    ]
    tally = FuzzResults()

    async def send() -> None:
        async with session(url) as client:
            alone = [_said(await post(client, _COMPLETIONS, one)) for one in witnesses]
            turns = itertools.cycle(zip(witnesses, alone, strict=True))
            for start in range(0, len(requests), BATCH):
                batch, (control, expected) = requests[start : start + BATCH], next(turns)
                seen, *answers = await asyncio.gather(
                    *(post(client, *one) for one in [(_COMPLETIONS, control), *batch])
                )
                for answer, request in zip(answers, batch, strict=True):
                    tally.add(answer, request)
                if not seen.complete or _said(seen) != expected:
                    tally.faults.append(f"the witness got {seen.text[:300]}\n  beside {batch!a}")
                if seen.status >= 500:
                    return

    with tally.until_the_server_is_gone():
        asyncio.run(send())
    return tally


def _said(answer: Answer) -> tuple[str, list[set[str]]]:
    """The text, and the likeliest tokens at each place."""
    choice = json.loads(answer.text)["choices"][0]
    return choice["text"], list(map(set, (choice["logprobs"] or {}).get("top_logprobs", [])))


def from_openapi(url: str, model: str, count: int, seed: int) -> FuzzResults:
    """Bodies that fit the document and bodies that break it, shared among the routes."""
    schema = schemathesis.openapi.from_url(f"{url}/openapi.json")
    operations = [result.ok() for result in schema.get_all_operations()]  # type: ignore[union-attr]
    modes = list(schemathesis.GenerationMode)
    share = -(-count // (sum(bool(one.body) for one in operations) * len(modes)))
    chance, tally = random.Random(seed), FuzzResults()

    async def send(case: Any, body: bytes | None) -> None:
        query = {name: str(value) for name, value in (case.query or {}).items()}
        headers = {"content-type": "application/json"}
        path = case.formatted_path
        with tally.until_the_server_is_gone():
            async with (
                session(url) as client,
                client.request(case.method, path, params=query, data=body, headers=headers) as got,
            ):
                tally.add(await read(got), (case.method, path, body))

    for operation in operations:
        if not operation.body:
            for case in _examples(operation.as_strategy(), 2, seed):
                asyncio.run(send(case, None))
            continue
        for mode in modes:
            strategy = operation.as_strategy(generation_mode=mode)
            cases = _examples(strategy, 1 + share // _USES, seed)
            for number in range(share):
                case = cases[number % len(cases)]
                body = case.body
                if number >= len(cases) and isinstance(body, dict) and body:
                    body = _lend(body, plain_request(operation.path, model, SECRET, 8), chance)
                data = body if isinstance(body, bytes) else json.dumps(body, default=repr).encode()
                asyncio.run(send(case, data))
    return tally


def _lend(body: dict[str, Any], good: dict[str, Any], chance: random.Random) -> dict[str, Any]:
    """A random body seldom names the right model, so its fields also go into a valid body."""
    lent = dict(chance.sample(list(body.items()), min(len(body), chance.randint(1, 3))))
    good |= {"stream": chance.random() < 0.3, "temperature": round(chance.uniform(0, 1), 1)}
    return good | lent | {"model": good["model"]}
