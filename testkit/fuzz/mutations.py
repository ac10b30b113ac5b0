"""Every field of every route, and every place in a few nested bodies, given each odd value."""

import asyncio
import random
from collections.abc import Iterator
from typing import Any

import httpx

from testkit.fuzz.answers import SECRET, plain_request, post, session
from testkit.fuzz.generated import BATCH, FuzzResults

_ODD: list[Any] = [
    None,
    True,
    False,
    -1,
    2**64,
    0.5,
    "",
    "odd",
    "\ud800",
    [],
    [None],
    [[]],
    [{}],
    {},
    {"a": 1},
]
_FUNCTION = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"type": "string"}}}}
_CALL = {"name": "f", "arguments": f'{{"a": "{SECRET}"}}'}
_TEXT = {"type": "text", "text": SECRET}
_FORMAT = {"name": "a", "schema": {"type": "boolean"}}
_NESTED: dict[str, dict[str, Any]] = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "user", "content": [_TEXT]},
            {
                "role": "assistant",
                "tool_calls": [{"id": "1", "type": "function", "function": _CALL}],
            },
            {"role": "tool", "tool_call_id": "1", "content": SECRET},
        ],
        "tools": [{"type": "function", "function": _FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
    },
    "/v1/completions": {"response_format": {"type": "json_schema", "json_schema": _FORMAT}},
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [_TEXT | {"type": "input_text"}]},
            {"type": "function_call", "call_id": "1", **_CALL},
            {"type": "function_call_output", "call_id": "1", "output": SECRET},
        ],
        "tools": [{"type": "function", **_FUNCTION}],
        "text": {"format": {"type": "json_schema", **_FORMAT}},
    },
    "/v1/messages": {
        "system": [_TEXT],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f"}]},
            {"role": "user", "content": [{"type": "tool_result", "content": [_TEXT]}]},
        ],
        "tools": [{"name": "f", "input_schema": _FUNCTION["parameters"]}],
        "tool_choice": {"type": "auto"},
    },
}


def _variants(value: Any) -> Iterator[Any]:
    """The value with one place in it replaced, or left out."""
    yield from _ODD
    if isinstance(value, dict):
        for key, inner in value.items():
            yield {name: other for name, other in value.items() if name != key}
            yield from (value | {key: variant} for variant in _variants(inner))
    elif isinstance(value, list):
        for at, inner in enumerate(value):
            yield from ([*value[:at], variant, *value[at + 1 :]] for variant in _variants(inner))


def _requests(document: dict[str, Any], model: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for route, methods in document["paths"].items():
        if not (content := methods.get("post", {}).get("requestBody", {}).get("content")):
            continue
        schema = content["application/json"]["schema"]
        names = (one["$ref"].rpartition("/")[2] for one in schema.get("anyOf", [schema]))
        shapes = [document["components"]["schemas"][name] for name in names]
        good = plain_request(route, model, SECRET, 4)
        for field in dict.fromkeys(field for shape in shapes for field in shape["properties"]):
            yield from ((route, good | {field: value}) for value in _ODD)
        for field, value in (nested := _NESTED.get(route, {})).items():
            yield from ((route, good | nested | {field: one}) for one in _variants(value))


def odd_values(url: str, model: str, count: int, seed: int) -> FuzzResults:
    document = httpx.get(f"{url}/openapi.json", timeout=60, trust_env=False).json()
    chance, requests, tally = random.Random(seed), list(_requests(document, model)), FuzzResults()
    chance.shuffle(requests)
    requests = [
        (route, {"stream": chance.random() < 0.3} | body) for route, body in requests[:count]
    ]

    async def send() -> None:
        async with session(url) as client:
            for start in range(0, len(requests), BATCH):
                batch = requests[start : start + BATCH]
                answers = await asyncio.gather(*(post(client, *one) for one in batch))
                for answer, request in zip(answers, batch, strict=True):
                    tally.add(answer, request)

    with tally.until_the_server_is_gone():
        asyncio.run(send())
    return tally
