"""A request's fields other than its messages, as /v1/chat/completions takes them."""

from collections.abc import Callable, Iterator
from typing import Any

from .fields import SYSTEM, Fields, integer_of, is_bookkeeping, number_of, object_of, parsed, words

# Objects in which logs and other APIs keep the settings.
GROUPS = words(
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
# Langfuse's unset length is inf, and OpenTelemetry's empty list reaches it as an object.
_UNSET: tuple[Any, ...] = ([], {}, "[]", "{}", "null", "None", "inf", '{"arrayValue":{}}')

# It gives None for a value that the field does not take.
Convert = Callable[[Any], Any]


def _at_least(least: int, convert: Convert) -> Convert:
    return lambda value: n if (n := convert(value)) is not None and n >= least else None


def _flag(value: Any) -> bool | None:
    return {"true": True, "false": False}.get(str(value).strip().lower())


def _of_type(*kinds: type) -> Convert:
    return lambda value: found if isinstance(found := parsed(value), kinds) else None


def _text(value: Any) -> str | None:
    return value if isinstance(value, str) else None


def _response_format(value: Any) -> Fields | None:
    match value := parsed(value):
        case {"type": "json_schema", "schema": _}:  # Only chat nests the schema.
            schema = {key: item for key, item in value.items() if key != "type"}
            return {"type": "json_schema", "json_schema": {"name": "answer"} | schema}
        case {"type": "json_schema" | "json_object" | "text" | "structural_tag"}:
            return dict(value)
        case "json" | "json_object":
            return {"type": "json_object"}
    return None


def _prediction(value: Any) -> Fields | None:
    if isinstance(found := parsed(value), dict) and found.get("type") == "content":
        return found
    return {"type": "content", "content": value} if isinstance(value, str) else None


def _tool_choice(value: Any) -> Any:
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
    # A flag in chat, and a number in completions.
    "logprobs": lambda value: integer_of(value) if _flag(value) is None else _flag(value),
    "stop": lambda value: _of_type(list)(value) or _text(value),
    "tools": _of_type(list),
    "tool_choice": _tool_choice,
    "response_format": _response_format,
    "prediction": _prediction,
}
SETTINGS = frozenset(_CONVERSIONS)


def chat_settings(fields: Fields, unsent: set[str], *, name_unknown: bool) -> Fields:
    """What cannot be sent is named in `unsent`. A log's own columns need not be."""
    settings: Fields = {}
    # A stable sort, which lets max_completion_tokens override max_tokens, as vLLM does.
    for key in sorted(fields, key=_RENAMED.__contains__):
        value, name = fields[key], _RENAMED.get(key, key)
        if value in _UNSET:
            continue
        if key in (*GROUPS, "text", "reasoning") and (group := object_of(value)):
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
    """The fields, then each object of settings inside them."""
    yield fields
    for key in GROUPS if depth < _DEEPEST else ():
        if key in fields:
            yield from with_groups(object_of(fields[key]), depth + 1)


def other_fields(fields: Fields) -> Fields:
    """Those that are no setting, at any depth."""
    return {
        key: value
        for group in with_groups(fields)
        for key, value in group.items()
        if _RENAMED.get(key, key) not in SETTINGS and not (key in GROUPS and object_of(value))
    }
