"""A message that a tracer logged as Python prints it, as it does for Agno and LlamaIndex."""

import ast
import contextlib
import re
import warnings
from typing import Any

_LONGEST = 1 << 20
_START = re.compile(r"\w*Message\(\w+=|(role|content|id)=['\"<]")
_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
# A string, an enum's member, any other object, or the space that pydantic puts between fields.
_TOKEN = re.compile(rf"({_STRING})|<[\w.]+: ({_STRING})>|(<[\w.]+ object at \w+>)|(?<!,) (?=\w+=)")


def from_repr(value: Any) -> Any:
    """The message's fields, or else the value. Nothing is evaluated."""
    if not isinstance(value, str) or len(value) > _LONGEST or not _START.match(value):
        return value
    code = _TOKEN.sub(lambda token: token[1] or token[2] or ("None" if token[3] else ", "), value)
    with (
        contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),
    ):
        name = value.partition("(")[0]
        call = code if name.isidentifier() else f"Message({code})"
        fields = _value(ast.parse(call, mode="eval").body)
        return {"type": name, **fields} if name.isidentifier() else fields
    return value


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Call(args=[], keywords=keywords):
            return {str(keyword.arg): _value(keyword.value) for keyword in keywords}
        case ast.Call(args=arguments):  # Such as a date, or AnyUrl('...').
            return _value(arguments[0]) if len(arguments) == 1 else list(map(_value, arguments))
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return list(map(_value, items))
        case ast.Dict(keys=keys, values=items):
            return {str(_value(key)): _value(item) for key, item in zip(keys, items, strict=True)}
        case ast.Constant(value=str() | int() | float() | None as constant):
            return constant
        case ast.UnaryOp():
            return ast.literal_eval(node)
    raise ValueError
