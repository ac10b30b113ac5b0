"""The latest messages' text as the model would write it, where that differs from the prompt's."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

# As `cat -n`, `grep -n` and the file readers of coding agents number their lines.
_LINE_NUMBER = re.compile(r"^ {0,8}\d{1,7}(?:\t|→| ?\| ?|: ?)", re.MULTILINE)
# A text with fewer lines is not taken for a file.
_MIN_FILE_LINES = 3
# The closing quote is optional, since a result may have been cut off.
_JSON_STRING = re.compile(r'"((?:[^"\\]+|\\.)*)"?')
_MAX_MESSAGES = 8


def respelt(body: Mapping[str, Any], limit: int) -> Iterator[str]:
    """The newest text comes first. Only the first `limit` characters of each message are read."""
    for message in body["messages"][::-1][:_MAX_MESSAGES]:
        # vLLM also takes gpt-oss's own messages, which are objects.
        if not isinstance(message, dict) or message.get("role") not in ("tool", "user"):
            continue
        for text in _plain_texts(given := _text_of(message.get("content"))[:limit]):
            if text != given:
                yield text
            # An edit quotes the text in a tool's argument, which many models write as JSON.
            if body.get("tools") and text.count("\n") >= _MIN_FILE_LINES:
                yield json.dumps(text, ensure_ascii=False)


def _text_of(content: object) -> str:
    if isinstance(content, list):
        texts = (part.get("text") for part in content if isinstance(part, dict))
        return "\n".join(text for text in texts if isinstance(text, str))
    return content if isinstance(content, str) else ""


def _plain_texts(text: str) -> Iterator[str]:
    for one in _unescaped_strings(text) or [text]:
        one = one.replace("\r\n", "\n")
        bare, count = _LINE_NUMBER.subn("", one)
        yield bare if count >= _MIN_FILE_LINES else one


def _unescaped_strings(text: str) -> list[str]:
    """If the text is JSON, those of its strings that have escapes."""
    if not text.lstrip().startswith(("{", "[", '"')):
        return []
    strings = []
    for escaped in _JSON_STRING.findall(text):
        if "\\" in escaped:
            with contextlib.suppress(ValueError):
                strings.append(json.loads(f'"{escaped}"', strict=False))
    return strings
