"""The names of a record's fields, and values that a table or a log keeps as text."""

import ast
import contextlib
import functools
import json
import math
import re
import warnings
from collections.abc import Iterable
from typing import Any

Fields = dict[str, Any]


def words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


# In each of these, the first that a record has is used.
MESSAGES = words("messages conversations conversation turns contents dialog dialogue chat")
QUESTIONS = words(
    "prompt question problem query user_prompt user_message user_input prompt_text prompts "
    "instruction input inputs"
)
ENVELOPES = words("body proxy_server_request request_body request params payload")
SYSTEM = words(
    "system system_prompt system_message system_instruction system_instructions instructions"
)
ASKING = frozenset((*MESSAGES, *QUESTIONS, *ENVELOPES))

# Fields that say who asked, or what came back. They do not change the work of a request.
_BOOKKEEPING = re.compile(
    r"|(.*_)?(id|ids|idx|index|key|token|secret|url|time|at|name|cost|status|latency|ms|type)"
    r"|(.*_)?(answers?|solutions?|outputs?|responses?|completions?|references?|labels?|usage)"
    r"|(prompt|input|total)_tokens|usage_details|model|stream|stream_options|user|store|metadata"
    r"|headers|extra_headers|authorization|timeout|max_retries|service_tier|safety_identifier"
    r"|cache_control|anthropic_version|method|route|path|endpoint|object|version|tags|source"
    r"|category|subject|level|difficulty|split|language|code|entry_point|(.*_)?test(_.*)?"
)
_PROMPT_LENGTH = re.compile(r"(num_)?(request|input|prompt|context|prefill)_?(tokens|len|length)")
_LONGEST_LITERAL = 1 << 18


def is_bookkeeping(name: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(name[:100]))


def has_only_lengths(names: Iterable[str]) -> bool:
    """For a record with no prompt: is it from a trace such as BurstGPT's, Azure's or Mooncake's?"""
    return any(map(_PROMPT_LENGTH.fullmatch, names))


def snake_case(name: str) -> str:
    """`maxTokens`, `Max Tokens` and `max_tokens` are one name."""
    return _snake_case(name[:100])


@functools.lru_cache(1024)
def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z]|ID)|[\s-]+", "_", name.strip()).lower().lstrip("@")


def fold_keys(record: dict[Any, Any]) -> Fields:
    """An empty cell is no field, and a column `a.b` is the field `b` of `a`."""
    fields: Fields = {}
    for key, value in record.items():
        if value is None or value == "":
            continue
        outer, _, inner = snake_case(str(key)).partition(".")
        if not inner:
            fields[outer] = value
        elif isinstance(held := fields.get(outer, {}), dict):
            fields[outer] = held | {inner: value}
    return fields


def first_key(fields: Fields, keys: Iterable[str]) -> str | None:
    return next((key for key in keys if key in fields), None)


def parsed(value: Any) -> Any:
    """The list or object that a text holds, as JSON or as pandas writes it. Else the value."""
    if not isinstance(value, str) or not value.lstrip().startswith(("{", "[", '"{', '"[')):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return parsed(json.loads(value))  # Some exports encode twice.
    if value.startswith(("['", "{'", "[{'", '["')) and len(value) < _LONGEST_LITERAL:
        with (
            contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            return json.loads(json.dumps(ast.literal_eval(value)))
    return value


def object_of(value: Any) -> Fields:
    """Empty for what is no object."""
    return fold_keys(value) if isinstance(value := parsed(value), dict) else {}


def number_of(value: Any) -> float | None:
    if isinstance(value, str):
        value = value.replace(",", ".")
    elif isinstance(value, bool) or not isinstance(value, int | float):
        return None
    with contextlib.suppress(ValueError, OverflowError):
        return number if math.isfinite(number := float(value)) else None
    return None


def integer_of(value: Any) -> int | None:
    """In a whole number, a mark before three digits separates thousands."""
    if type(value) is int:
        return value
    if isinstance(value, str) and re.fullmatch(r"\d{1,3}([,.'\s]\d{3})+", value.strip()):
        value = re.sub(r"\D", "", value)
    number = number_of(value)
    return int(number) if number is not None and number.is_integer() else None


def text_of(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
