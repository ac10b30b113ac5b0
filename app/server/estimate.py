"""What a request may take, from a body that is not yet validated or tokenized."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

_INT = TypeAdapter(int)  # As lenient as vLLM's validation, which accepts "2" and 2.0.
_BYTES_PER_TOKEN = 4
# For an answer whose request sets no length.
_ANSWER_TOKENS = 256
_LENGTHS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
# An image or a sound, as OpenAI and Anthropic send one. It has far fewer tokens than text as long.
_MEDIA = re.compile(rb';base64,[^"]*|"data": ?"[^"]*')


def count_of(value: Any) -> int:
    """0 if the field is not a count. vLLM then refuses it, or takes its default."""
    try:
        return max(0, _INT.validate_python(value or 0))
    except ValidationError:
        return 0


def estimate_tokens(raw: bytes, body: Mapping[str, Any], sequences: int) -> int:
    text_bytes = len(raw) - sum(match.end() - match.start() for match in _MEDIA.finditer(raw))
    length = count_of(next(filter(None, map(body.get, _LENGTHS)), None)) or _ANSWER_TOKENS
    return text_bytes // _BYTES_PER_TOKEN + sequences * length
