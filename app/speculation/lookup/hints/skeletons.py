"""Examples of what a request's JSON schema and tools allow, for their keys and punctuation."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

# A schema may refer to itself, so an example ends at this depth, and all end at about this size.
_MAX_DEPTH, _CHARACTERS_PER_VALUE = 8, 8
MAX_SKELETON_CHARACTERS = 16_000
# Each further example takes the next choice of every `enum` and `anyOf`.
_MAX_EXAMPLES = 4
_SCALARS = {"integer": 1, "number": 1, "boolean": True, "null": None}


def skeletons(body: Mapping[str, Any], render: Callable[[list[dict[str, Any]]], str]) -> str:
    examples, texts = _Examples(), []
    response_format = (body.get("response_format") or {}).get("json_schema") or {}
    for schema in (
        response_format.get("schema"),
        (body.get("structured_outputs") or {}).get("json"),
    ):
        for example in examples.of(schema):
            # The grammar allows any whitespace, and models write one of these two.
            texts += [json.dumps(example, ensure_ascii=False, indent=n) for n in (2, None)]
    calls = [
        {"name": tool["function"]["name"], "arguments": example}
        for tool in body.get("tools") or ()
        for example in examples.of(tool["function"].get("parameters"), count=1)
    ]
    if calls and body.get("tool_choice") != "none":
        texts.append(_as_written(calls, render))
    return "\n".join(texts)


def _as_written(calls: list[dict[str, Any]], render: Callable[[list[dict[str, Any]]], str]) -> str:
    """The calls in the chat template's format, or as JSON if the template has none."""
    # Some templates insist on an id of nine characters.
    tool_calls = [{"id": "call00000", "type": "function", "function": call} for call in calls]
    answer = {"role": "assistant", "content": "", "tool_calls": tool_calls}
    with contextlib.suppress(Exception):  # A template is a program, and may refuse anything.
        if calls[-1]["name"] in (text := render([{"role": "user", "content": "x"}, answer])):
            return text
    return "\n".join(json.dumps(call, ensure_ascii=False) for call in calls)


class _Examples:
    """A schema is any JSON from a client, so whatever is not understood counts as a string."""

    def __init__(self) -> None:
        self._room = MAX_SKELETON_CHARACTERS

    def of(self, schema: object, count: int = _MAX_EXAMPLES) -> list[object]:
        if isinstance(schema, str):
            with contextlib.suppress(ValueError, RecursionError):
                schema = json.loads(schema)
        if not isinstance(schema, dict) or self._room < 0:
            return []
        examples: list[object] = []
        for choice in range(count):
            if (example := self._value(schema, schema, choice, 0)) in examples:
                break
            examples.append(example)
        return examples

    def _quoted(self, value: object) -> object:
        self._room -= len(str(value))
        return value

    def _value(self, schema: object, root: dict[str, Any], choice: int, depth: int) -> object:
        self._room -= _CHARACTERS_PER_VALUE
        if not isinstance(schema, dict) or depth > _MAX_DEPTH or self._room < 0:
            return "x"

        def inner(part: object) -> object:
            return self._value(part, root, choice, depth + 1)

        def chosen(key: str) -> Iterator[Any]:
            if isinstance(options := schema.get(key), list) and options:
                yield options[choice % len(options)]

        if "const" in schema:
            return self._quoted(schema["const"])
        for value in chosen("enum"):
            return self._quoted(value)
        for key in ("anyOf", "oneOf", "allOf"):
            for option in chosen(key):
                return inner(option)
        if isinstance(reference := schema.get("$ref"), str):
            self._room -= len(reference)
            return inner(_resolve(reference, root))
        if isinstance(properties := schema.get("properties"), dict):
            return {
                self._quoted(key): inner(part) for key, part in properties.items() if self._room > 0
            }
        kind = next(chosen("type"), schema.get("type"))
        if kind == "array":  # Two items also show what stands between them.
            return [inner(schema.get("items")) for _ in range(2)]
        return {} if kind == "object" else _SCALARS.get(str(self._quoted(kind)), "x")


def _resolve(reference: str, root: object) -> object:
    for name in reference.split("/")[1:]:
        root = root.get(name) if isinstance(root, dict) else None
    return root
