"""Convert a request's sampling settings and tools to those of /v1/chat/completions."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from .faults import require_kept
from .fields import (
    SYSTEM,
    Fields,
    first_value,
    integer_of,
    number_of,
    object_of,
    parsed,
    snake_keys,
    words,
)

# Fields that say who asked, or what came back. They do not change the work of a request.
_BOOKKEEPING = re.compile(
    r"|(.*_)?(id|ids|idx|index|key|token|secret|url|time|at|name|cost|status|latency|ms|type)"
    r"|(.*_)?(answers?|solutions?|outputs?|responses?|completions?|references?|labels?|usage)"
    r"|(prompt|input|total)_tokens|usage_details|model|stream|stream_options|user|store|metadata"
    r"|headers|extra_headers|authorization|timeout|max_retries|service_tier|safety_identifier"
    r"|cache_control|anthropic_version|method|route|path|endpoint|object|version|tags|source"
    r"|category|subject|level|difficulty|split|language|code|entry_point|(.*_)?test(_.*)?"
)
_SCHEMAS = words("parameters input_schema parameters_json_schema parameter_definitions schema")
# Objects in which logs and other APIs keep the settings.
_GROUPS = words(
    "model_parameters optional_params invocation_params sampling_params generation_config "
    "inference_config parameters params options settings extra_body output_config config "
    "model_settings model_kwargs kwargs tool_config function_calling_config"
)
_DEEPEST = 3
_RENAMED = {
    **dict.fromkeys(
        words("max_completion_tokens max_output_tokens max_new_tokens num_predict"), "max_tokens"
    ),
    "max_tokens_to_sample": "max_tokens",
    "stop_sequences": "stop",
    "functions": "tools",
    "function_call": "tool_choice",
    "output_format": "response_format",
    "format": "response_format",
    "effort": "reasoning_effort",
}
# These mean that a setting is absent. The last two are Langfuse's, for a length and for a list.
_UNSET: tuple[object, ...] = ([], {}, "[]", "{}", "null", "None", "inf", '{"arrayValue":{}}')

# A converter returns None for a value that its field does not take.
Convert = Callable[[object], Any]


def _at_least(least: int, convert: Convert) -> Convert:
    return lambda value: n if (n := convert(value)) is not None and n >= least else None


def _flag(value: object) -> bool | None:
    return {"true": True, "false": False}.get(str(value).strip().lower())


def _of_type(*kinds: type) -> Convert:
    return lambda value: found if isinstance(found := parsed(value), kinds) else None


def _text(value: object) -> str | None:
    return value if isinstance(value, str) else None


def _response_format(value: object) -> Fields | None:
    match value := parsed(value):
        case {"type": "json_schema", "schema": _}:  # Only chat nests the schema.
            schema = {key: item for key, item in value.items() if key != "type"}
            return {"type": "json_schema", "json_schema": {"name": "answer"} | schema}
        case {"type": "json_schema" | "json_object" | "text" | "structural_tag"}:
            return dict(value)
        case "json" | "json_object":
            return {"type": "json_object"}
    return None


def _prediction(value: object) -> Fields | None:
    if isinstance(found := parsed(value), dict) and found.get("type") == "content":
        return found
    return {"type": "content", "content": value} if isinstance(value, str) else None


def _tool_choice(value: object) -> object:
    match parsed(value):
        case ("auto" | "none" | "required" as kind) | {"type": "auto" | "none" as kind}:
            return kind
        case {"auto": _}:
            return "auto"
        case "any" | {"type": "any" | "required"} | {"any": _}:
            return "required"
        case (
            {"name": name}
            | {"toolName": name}
            | {"function": {"name": name}}
            | {"tool": {"name": name}}
        ):
            return {"type": "function", "function": {"name": name}}
    return None


_CONVERSIONS: dict[str, Convert] = {
    "temperature": _at_least(0, number_of),
    **dict.fromkeys(words("max_tokens n"), _at_least(1, integer_of)),
    **dict.fromkeys(
        words("top_p min_p presence_penalty frequency_penalty repetition_penalty length_penalty"),
        number_of,
    ),
    **dict.fromkeys(
        words(
            "top_k seed min_tokens top_logprobs prompt_logprobs truncate_prompt_tokens "
            "thinking_token_budget"
        ),
        integer_of,
    ),
    **dict.fromkeys(
        words(
            "ignore_eos parallel_tool_calls add_generation_prompt continue_final_message echo "
            "add_special_tokens skip_special_tokens spaces_between_special_tokens "
            "include_stop_str_in_output include_reasoning use_beam_search watermarking"
        ),
        _flag,
    ),
    **dict.fromkeys(
        words(
            "logit_bias chat_template_kwargs structured_outputs mm_processor_kwargs vllm_xargs "
            "media_io_kwargs repetition_detection"
        ),
        _of_type(dict),
    ),
    **dict.fromkeys(words("stop_token_ids allowed_token_ids bad_words documents"), _of_type(list)),
    **dict.fromkeys(words("reasoning_effort cache_salt chat_template truncation_side"), _text),
    # This is a flag in chat, and a number in completions.
    "logprobs": lambda value: integer_of(value) if _flag(value) is None else _flag(value),
    "stop": lambda value: _of_type(list)(value) or _text(value),
    "tools": _of_type(list),
    "tool_choice": _tool_choice,
    "response_format": _response_format,
    "prediction": _prediction,
}
SETTINGS = frozenset(_CONVERSIONS)


def is_bookkeeping(name: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(name[:100]))


def chat_settings(fields: Fields, unsent: set[str], *, name_unknown: bool = False) -> Fields:
    """A setting with a wrong value goes in `unsent`, and with `name_unknown` other fields too."""
    settings: Fields = {}
    # Other names come last, so that max_completion_tokens overrides max_tokens, as in vLLM.
    for key in sorted(fields, key=_RENAMED.__contains__):
        value, name = fields[key], _RENAMED.get(key, key)
        if value in _UNSET:
            continue
        if key in (*_GROUPS, "text", "reasoning") and (group := object_of(value)):
            settings = chat_settings(group, unsent, name_unknown=True) | settings
        elif name not in _CONVERSIONS:
            if name_unknown and not is_bookkeeping(key) and key not in SYSTEM:
                unsent.add(key)
        elif (converted := _CONVERSIONS[name](value)) is None:
            unsent.add(key)
        else:
            settings[name] = converted
    if object_of(fields.get("tool_choice")).get("disable_parallel_tool_use"):
        settings["parallel_tool_calls"] = False
    if fields.get("truncation") == "auto":  # The Responses API's name for it.
        settings["truncate_prompt_tokens"] = -1
        unsent.discard("truncation")
    return settings


def with_groups(fields: Fields, depth: int = 0) -> Iterator[Fields]:
    """Yield the fields, then each object of settings inside them."""
    yield fields
    for key in _GROUPS if depth < _DEEPEST else ():
        if key in fields:
            yield from with_groups(object_of(fields[key]), depth + 1)


def other_fields(fields: Fields) -> Fields:
    """Return the fields that are no setting, at any depth."""
    return {
        key: value
        for group in with_groups(fields)
        for key, value in group.items()
        if _RENAMED.get(key, key) not in SETTINGS and not (key in _GROUPS and object_of(value))
    }


def with_chat_tools(settings: Fields, unsent: set[str]) -> Fields:
    """vLLM refuses an empty list of tools, and a choice among none."""
    tools = [tool for given in settings.get("tools", []) for tool in _chat_tools(given, unsent)]
    if tools:
        return settings | {"tools": tools}
    if settings.get("tool_choice", "auto") not in ("auto", "none"):
        unsent.add("tool_choice")
    return {key: value for key, value in settings.items() if key not in ("tools", "tool_choice")}


def _chat_tools(tool: object, unsent: set[str]) -> list[Fields]:
    """Convert one entry of `tools`, which for Gemini declares several."""
    given = parsed(tool)
    fields = snake_keys(given) if isinstance(given, dict) else {}
    described = first_value(fields, ("description", *_SCHEMAS)) is not None
    match fields:
        case {"function_declarations": list(several)} | {"tools": list(several)}:
            return [one for entry in several for one in _chat_tools(entry, unsent)]
        case {"tool_spec": dict(inner)} | {"tool": {"json_schema": inner}}:
            return _chat_tools(inner, unsent)
        case {"function": dict()}:
            return [{"type": "function", **given}]
        case {"name": _} if described or fields.get("type", "function") == "function":
            sent = {"type": "function", "function": _function(fields)}
            require_kept(fields, sent, "tools", only_prose=True)
            return [sent]
        case {"type": "function"}:
            return [given]
    # The provider runs this tool, such as a web search, so the request has no definition of it.
    require_kept(given, [], "tools", only_prose=True)
    unsent.add(f"{fields.get('type', 'other')} tools")
    return []


def is_tool_definition(value: object) -> bool:
    match value:
        case {"type": "function", "function": dict()} | {"function_declarations": list()}:
            return True
        case {"name": _, "input_schema": _} | {"name": _, "description": _, "parameters": _}:
            return True
    return False


def _function(fields: Fields) -> Fields:
    given = ("name", "description", "strict")
    function = {key: fields[key] for key in given if fields.get(key) is not None}
    match parsed(first_value(fields, _SCHEMAS)):
        case {"json": schema} | {"jsonSchema": schema} | schema if schema:
            function["parameters"] = parsed(schema)
    return function
