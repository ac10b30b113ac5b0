"""The names of a record's fields, and the values that a table or a log keeps as text."""

import ast
import contextlib
import functools
import json
import math
import re
import warnings
from collections.abc import Iterable
from typing import Any

# A JSON object. Its values come from a user's file, so they may be of any type.
Fields = dict[str, Any]


def words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


# Each of these lists the names of one field, the preferred name first.
MESSAGES = words("messages conversations conversation turns contents dialog dialogue chat")
QUESTIONS = words(
    "prompt question problem query user_prompt user_message user_input prompt_text prompts "
    "instruction input inputs"
)
ENVELOPES = words("body proxy_server_request request_body request params payload")
SYSTEM = words(
    "system system_prompt system_message system_instruction system_instructions instructions"
)
# A record with any of these fields holds a prompt.
PROMPT_FIELDS = frozenset((*MESSAGES, *QUESTIONS, *ENVELOPES))

_LONGEST_REPR = 1 << 20
_MESSAGE_REPR = re.compile(r"\w*Message\(\w+=|(role|content|id)=['\"<]")
_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
# A string, an enum's member, any other object, or the space that pydantic puts between fields.
_TOKEN = re.compile(rf"({_STRING})|<[\w.]+: ({_STRING})>|(<[\w.]+ object at \w+>)|(?<!,) (?=\w+=)")


def snake_case(name: object) -> str:
    """`maxTokens`, `Max Tokens` and `max_tokens` are one name."""
    return _snake_case(str(name)[:100])


@functools.lru_cache(1024)
def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z]|ID)|[\s-]+", "_", name.strip()).lower().lstrip("@")


def snake_keys(value: Fields) -> Fields:
    return {snake_case(key): item for key, item in value.items()}


def object_of(value: object) -> Fields:
    """Return a record's fields without the empty ones, or nothing if the value is no object.

    A column `a.b` becomes the field `b` of `a`.
    """
    fields: Fields = {}
    for key, item in record.items() if isinstance(record := parsed(value), dict) else ():
        if item is None or item == "":
            continue
        outer, _, inner = snake_case(key).partition(".")
        if not inner:
            fields[outer] = item
        elif isinstance(held := fields.get(outer, {}), dict):
            fields[outer] = held | {inner: item}
    return fields


def list_of(value: object) -> list[Any]:
    return found if isinstance(found := parsed(value), list) else []


def first_key(fields: Fields, keys: Iterable[str]) -> str | None:
    return next((key for key in keys if key in fields), None)


def first_value(fields: Fields, keys: Iterable[str]) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def parsed(value: object) -> Any:
    """Return the list or object that a text holds, as JSON or as pandas writes it, or the value."""
    if not isinstance(value, str) or not value.lstrip().startswith(("{", "[", '"{', '"[')):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return parsed(json.loads(value))  # Some exports encode twice.
    return (value.startswith(("['", "{'", "[{'", '["')) and _from_python(value)) or value


def unquoted(value: object) -> Any:
    """Langfuse's CSV writes even a plain text as JSON, in quotes."""
    if isinstance(value, str) and value.startswith('"'):
        with contextlib.suppress(ValueError):
            return json.loads(value)
    return value


def from_message_repr(value: object) -> Any:
    """Read a message that was logged as Python prints it, as for Agno and LlamaIndex."""
    if not isinstance(value, str) or len(value) > _LONGEST_REPR or not _MESSAGE_REPR.match(value):
        return value
    code = _TOKEN.sub(lambda token: token[1] or token[2] or ("None" if token[3] else ", "), value)
    if not (name := value.partition("(")[0]).isidentifier():
        return _from_python(f"Message({code})") or value
    return {"type": name, **fields} if isinstance(fields := _from_python(code), dict) else value


def _from_python(code: str) -> Any:
    """Return the value that Python printed as this text, or None. Nothing is evaluated."""
    with (
        contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),
    ):
        return _literal(ast.parse(code, mode="eval").body) if len(code) < _LONGEST_REPR else None
    return None


def _literal(node: ast.expr | None) -> Any:
    match node:
        case ast.Call(args=[], keywords=keywords):
            return {str(keyword.arg): _literal(keyword.value) for keyword in keywords}
        case ast.Call(args=[argument]):  # Such as AnyUrl('...').
            return _literal(argument)
        case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Call(args=items):
            return list(map(_literal, items))
        case ast.Dict(keys=keys, values=items):
            return dict(zip(map(str, map(_literal, keys)), map(_literal, items), strict=True))
        case ast.Constant(value=str() | int() | float() | None as constant):
            return constant
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_literal(operand)
    raise ValueError


def number_of(value: object) -> float | None:
    if isinstance(value, str):
        value = value.replace(",", ".")
    elif isinstance(value, bool) or not isinstance(value, int | float):
        return None
    with contextlib.suppress(ValueError, OverflowError):
        return number if math.isfinite(number := float(value)) else None
    return None


def integer_of(value: object) -> int | None:
    """In a whole number, a comma or a point before three digits separates thousands."""
    if type(value) is int:
        return value
    if isinstance(value, str) and re.fullmatch(r"\d{1,3}([,.'\s]\d{3})+", value.strip()):
        value = re.sub(r"\D", "", value)
    number = number_of(value)
    return int(number) if number is not None and number.is_integer() else None


def text_of(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
