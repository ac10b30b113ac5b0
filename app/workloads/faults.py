"""What can be wrong with a record, and the check that converting it has lost no text.

The check knows no API's shapes, only which fields are labels. So a shape that no reader foresaw
makes a bad record, and never a shorter prompt.
"""

import functools
import json
import re
from collections.abc import Iterable, Iterator

from .fields import parsed, snake_case

# In characters. A record is held whole, so this limit bounds the memory that reading takes.
LONGEST_RECORD = 16 << 20
SHAPES = 'Give each record a "prompt", "question", "input", "turns" or "messages".'
NOT_UTF_8 = "this is not UTF-8 text. Save the workload as UTF-8."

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
_PROMPT_LENGTH = re.compile(r"(num_)?(request|input|prompt|context|prefill)_?(tokens|len|length)")


class BadRecord(ValueError):
    """The record is skipped. The message is one sentence of cause and one of cure."""


class NoRequest(BadRecord):
    """A sound record that asks for no text. It does not count towards refusing the file."""


class BadFile(Exception):
    """Reading cannot go on. The message begins with the place, and `Reading` adds the path."""


def too_long(where: str) -> BadFile:
    return BadFile(
        f"{where}: this record is over the limit of {LONGEST_RECORD >> 20} MiB. "
        "Remove it, or check the file's line ends and quotes."
    )


def lost(what: str) -> BadRecord:
    return BadRecord(
        f"{what[:120]} cannot be replayed, so the prompt would not be whole. "
        'Rewrite the record as chat "messages", or remove that part.'
    )


def why_no_prompt(names: Iterable[str], otherwise: str) -> str:
    """Traces such as BurstGPT's, Azure's and Mooncake's have a message of their own."""
    if not any(map(_PROMPT_LENGTH.fullmatch, names)):
        return otherwise
    return (
        "this gives the lengths of requests but has no text, and acceptance depends on the text. "
        "Use a workload with prompts, and --rate for the load."
    )


@functools.lru_cache(1024)
def is_label(name: str) -> bool:
    return bool(_LABEL.fullmatch(name))


def is_prose(text: str) -> bool:
    """Whether a text is more than one ASCII word, and so is not likely to be a setting."""
    return bool(re.search(r"\S\s+\S|[^\x00-\x7f]", text))


def require_kept(source: object, sent: object, path: str = "", *, only_prose: bool = False) -> None:
    """Raise unless each text in `source` is in `sent`. `only_prose` lets single words go."""
    if place := next(_missing(source, set(_strings_in(sent)), path, only_prose), None):
        raise lost(f'the text in "{place}"')


def require_unredacted(sent: object) -> None:
    if any(map(_PLACEHOLDER.fullmatch, _strings_in(sent))):
        raise BadRecord(
            "the logger has redacted or left out a part of this request. Log with its content on."
        )


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(item)


def _missing(value: object, texts: set[str], path: str, only_prose: bool) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            # Anthropic's `source` holds a document, but AutoGen's is only the name of a speaker.
            if not (is_label(snake_case(key)) or (key == "source" and isinstance(item, str))):
                yield from _missing(item, texts, f"{path}.{key}".lstrip("."), only_prose)
    elif isinstance(value, list):
        for place, item in enumerate(value):
            # An object in a list is no setting, but may be an agent's step, so every word counts.
            may_be_setting = only_prose and isinstance(item, str)
            yield from _missing(item, texts, f"{path}[{place}]", may_be_setting)
    elif isinstance(value, str) and value not in texts and (text := value.strip()):
        as_json = json.dumps(text, ensure_ascii=False)[1:-1]
        if any(text in sent or as_json in sent for sent in texts):
            return
        if not isinstance(inner := parsed(value), str):
            yield from _missing(inner, texts, path, only_prose)
        elif not only_prose or is_prose(text):
            yield path
