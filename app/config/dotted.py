"""vLLM's dotted flags: `--option.a.b 1` stands for `--option '{"a": {"b": 1}}'`."""

import json
import re
from typing import Any

# vLLM takes a fraction only with a decimal unit.
_WITH_UNIT = re.compile(r"(\d{1,20}(?:\.\d+(?=[kmgt]))?)([kmgtKMGT])")


def nest(path: str, value: Any) -> dict[str, Any]:
    """A path that ends in `+` takes a comma-separated list."""
    if path.endswith("+"):
        value = str(value).split(",")
    elif isinstance(value, str):
        value = _parse(value)
    first, *inner = path.removesuffix("+").split(".")
    for key in reversed(inner):
        value = {key: value}
    return {first: value}


def merge(earlier: Any, later: Any) -> Any:
    """As vLLM joins two dotted flags of one option."""
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | {key: merge(earlier.get(key), value) for key, value in later.items()}
    if isinstance(earlier, list) and isinstance(later, list):
        return earlier + later
    return later


def _parse(text: str) -> Any:
    if match := _WITH_UNIT.fullmatch(text):
        number, unit = match.groups()
        base = 1000 if unit.islower() else 1024
        return int(float(number) * base ** (1 + "kmgt".index(unit.lower())))
    try:
        return json.loads(text)
    except ValueError:
        return text
