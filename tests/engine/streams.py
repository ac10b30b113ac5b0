"""A request with tools on each route that parses them, and what a client makes of its stream."""

import json
from collections import defaultdict

ROUTES = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
LIMITS = {
    "chat": "max_completion_tokens",
    "messages": "max_tokens",
    "responses": "max_output_tokens",
}
_TOOLS = ("get_weather", "get_time")
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
_RANDOM = {"id", "item_id", "call_id", "signature", "system_fingerprint"}
_RANDOM |= {"created", "created_at", "completed_at"}


def request(route, messages, max_tokens=400):
    functions = [{"name": name, "description": name, "parameters": _SCHEMA} for name in _TOOLS]
    if route == "responses":
        tools = [{"type": "function", **function} for function in functions]
        return {"input": messages, "tools": tools, LIMITS[route]: max_tokens}
    body = {"messages": messages, LIMITS[route]: max_tokens}
    if route == "messages":
        return body | {"tools": [{"name": name, "input_schema": _SCHEMA} for name in _TOOLS]}
    tools = [{"type": "function", "function": function} for function in functions]
    return body | {"tools": tools, "stream_options": {"include_usage": True}}


def comparable(events):
    """Each choice's events in order, with only the presence of random ids and times."""
    by_choice = defaultdict(list)
    for event in events:
        choices = event.get("choices")
        by_choice[choices[0]["index"] if choices else None].append(_steady(event))
    return by_choice


def _steady(value):
    if isinstance(value, dict):
        return {key: bool(one) if key in _RANDOM else _steady(one) for key, one in value.items()}
    return [_steady(one) for one in value] if isinstance(value, list) else value


def calls_of(events):
    """Each call's name and arguments, put together from the deltas."""
    calls = defaultdict(lambda: ["", ""])
    for index, name, arguments in (part for event in events for part in _parts(event)):
        calls[index][0] += name or ""
        calls[index][1] += arguments or ""
    return [(name, json.loads(arguments)) for name, arguments in calls.values()]


def _parts(event):
    match event:
        case {"choices": [{"delta": {"tool_calls": calls}}]}:
            for call in calls:
                function = call.get("function", {})
                yield call["index"], function.get("name"), function.get("arguments")
        case {"content_block": {"type": "tool_use", "name": name}}:
            yield event["index"], name, ""
        case {"delta": {"partial_json": arguments}}:
            yield event["index"], "", arguments
        case {"type": "response.output_item.added", "item": {"type": "function_call"} as item}:
            yield event["output_index"], item["name"], ""
        case {"type": "response.function_call_arguments.delta"}:
            yield event["output_index"], "", event["delta"]


def reasoning_of(events):
    return "".join(map(_reasoning, events))


def _reasoning(event):
    match event:
        case (
            {"choices": [{"delta": {"reasoning": str(text)}}]}
            | {"delta": {"thinking": text}}
            | {"type": "response.reasoning_text.delta", "delta": text}
        ):
            return text
    return ""
