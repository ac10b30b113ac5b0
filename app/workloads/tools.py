"""The tools of a request, as /v1/chat/completions takes them."""

from typing import Any

from .fields import Fields, parsed, words
from .losses import require_kept
from .parts import first_of, named

_SCHEMAS = words("parameters input_schema parameters_json_schema parameter_definitions schema")


def with_chat_tools(settings: Fields, unsent: set[str]) -> Fields:
    """vLLM refuses an empty list of tools, and a choice among none."""
    tools = [tool for given in settings.get("tools", []) for tool in chat_tools(given, unsent)]
    if tools:
        return settings | {"tools": tools}
    if settings.get("tool_choice", "auto") not in ("auto", "none"):
        unsent.add("tool_choice")
    return {key: value for key, value in settings.items() if key not in ("tools", "tool_choice")}


def chat_tools(tool: Any, unsent: set[str]) -> list[Fields]:
    """One entry of `tools`, which for Gemini declares several."""
    tool = parsed(tool)
    fields = named(tool) if isinstance(tool, dict) else {}
    match fields:
        case {"function_declarations": list(several)} | {"tools": list(several)}:
            return [one for given in several for one in chat_tools(given, unsent)]
        case {"tool_spec": dict(inner)} | {"tool": {"json_schema": inner}}:
            return chat_tools(inner, unsent)
        case {"function": dict()}:
            return [{"type": "function", **tool}]
        case {"name": _} if _is_a_function(fields):
            sent = {"type": "function", "function": _function(fields)}
            require_kept(fields, sent, "tools", only_prose=True)
            return [sent]
        case {"type": "function"}:
            return [tool]
    # One that the provider runs, such as a web search. The request has no text of it.
    require_kept(tool, [], "tools", only_prose=True)
    unsent.add(f"{fields.get('type', 'other')} tools")
    return []


def is_definition(value: Any) -> bool:
    match value:
        case {"type": "function", "function": dict()} | {"function_declarations": list()}:
            return True
        case {"name": _, "input_schema": _} | {"name": _, "description": _, "parameters": _}:
            return True
    return False


def _is_a_function(fields: Fields) -> bool:
    described = first_of(fields, ("description", *_SCHEMAS)) is not None
    return described or fields.get("type", "function") == "function"


def _function(fields: Fields) -> Fields:
    given = ("name", "description", "strict")
    function = {key: fields[key] for key in given if fields.get(key) is not None}
    match parsed(first_of(fields, _SCHEMAS)):
        case {"json": schema} | {"jsonSchema": schema} | schema if schema:
            function["parameters"] = parsed(schema)
    return function
