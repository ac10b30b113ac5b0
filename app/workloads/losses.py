"""Check that what is sent has all the text of what was read.

The check knows nothing of any shape, only which fields are labels. So a shape that no reader
foresaw makes a bad record, and never a shorter prompt.
"""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from .fields import parsed, snake_case
from .records import BadRecord

# Fields that describe a message or a request, and that no model is shown as text.
_LABEL = re.compile(
    r"(.*[._])?(id|ids|uuid|index|type|kind|role|status|state|format|model|mode|version|signature"
    r"|time|timestamp|date|at|lang|language|country|ip|headers?|meta|metadata|usage|metrics"
    r"|filename|modality|provider|logprobs|annotations|citations|settings|schema)"
    r"|(author|agent|model|provider|user|event|sender)[._]name|(finish|stop)_reasons?"
    r"|(provider|http)_(options|details|data|specific_fields)|cache_(control|point)"
    r"|from|speaker|source_name|author|sender|user|phase|detail|tags|object|caller|server_label"
    r"|gen_ai\.system|encrypted_content|redacted_content|artifact|markdown|openai_moderation"
)
# What a logger writes in place of the text that it leaves out.
_PLACEHOLDER = re.compile(
    r"redacted-by-litellm|__REDACTED__|<(fully masked|truncated due to)[^>]*>"
    r"|(data:[\w/+-]+;base64,)?@@@langfuseMedia:.*@@@"
)
_PROSE = re.compile(r"\S\s+\S|[^\x00-\x7f]")


@functools.lru_cache(1024)
def is_label(name: str) -> bool:
    return bool(_LABEL.fullmatch(name[:100]))


def is_prose(text: str) -> bool:
    return bool(_PROSE.search(text))


def lost(what: str) -> BadRecord:
    return BadRecord(
        f"{what[:120]} cannot be replayed, so the prompt would not be whole. "
        'Rewrite the record as chat "messages", or remove that part.'
    )


def require_kept(source: Any, sent: Any, path: str, *, only_prose: bool = False) -> None:
    """`only_prose` lets single words go, where they may be settings."""
    texts = set(strings_in(sent))
    if place := next(_missing(source, texts, path, only_prose), None):
        raise lost(f'the text in "{place}"')


def require_logged(sent: Any) -> None:
    if any(map(_PLACEHOLDER.fullmatch, strings_in(sent))):
        raise BadRecord(
            "the logger has redacted or left out a part of this request. Log with its content on."
        )


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def _missing(value: Any, texts: set[str], path: str, only_prose: bool) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            # Anthropic's `source` holds a document, and AutoGen's the name of a speaker.
            if not (is_label(snake_case(str(key))) or (key == "source" and isinstance(item, str))):
                yield from _missing(item, texts, f"{path}.{key}".lstrip("."), only_prose)
    elif isinstance(value, list):
        for place, item in enumerate(value):
            # No setting is a list of objects, but an agent's steps are.
            yield from _missing(
                item, texts, f"{path}[{place}]", only_prose and isinstance(item, str)
            )
    elif isinstance(value, str) and value not in texts and (text := value.strip()):
        as_json = json.dumps(text, ensure_ascii=False)[1:-1]
        if any(text in sent or as_json in sent for sent in texts):
            return
        if not isinstance(inner := parsed(value), str):
            yield from _missing(inner, texts, path, only_prose)
        elif not only_prose or is_prose(text):
            yield path
