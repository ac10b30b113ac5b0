"""One part of a message, as any API or framework spells it: text, an image, a call or a result.

They differ mostly in their names, so each reader lists the names, and not the frameworks.
"""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

from .faults import is_label, lost
from .fields import Fields, first_value, parsed, snake_case, snake_keys, text_of, words

_KINDS = words("type part_kind block_type kind content_type")
# A part that names its kind with a key, as in {"toolUse": {...}}.
_WRAPPERS = words(
    "function_call function_response tool_use tool_result tool_call tool_call_result "
    "tool_invocation function message_content inline_data file_data image image_url "
    "reasoning_content reasoning_text guard_content executable_code code_execution_result"
)
_TEXT = re.compile(r"|(.*_)?(text|prompt)|refusal|(message|guard|text)_content|executable_code")
_REASONING = re.compile(r"(redacted_)?(thinking|reasoning|thought)(_content|_text)?")
_RESULT = re.compile(r".*(tool|function|call|execution)_(result|response|output|return)(_content)?")
_CALL = re.compile(r"(.*_)?(call|tool_use)(_content)?|function|custom|tool_invocation|dynamic_tool")
_MEDIA = re.compile(r"(input_)?image(_url)?|blob|uri|binary|media|file|inline_data|file_data")
# These kinds of part only mark a place, and hold nothing.
_MARKS = words("cache_point step_start")
_CHAT_PARTS = words("image_url input_audio audio_url video_url file refusal")

_TEXTS = words("text content value refusal code")
_THOUGHTS = words("thinking reasoning text content summary")
_IDS = words("call_id tool_call_id tool_use_id id")
_NAMES = words("name tool_name function_name")
_ARGUMENTS = words("arguments args input tool_args tool_kwargs parameters")
_OUTPUTS = words("response result output content error_text")
_LOCATIONS = words("url uri file_uri image_url image data bytes base64 content")

# A message's content in the chat API: a text, or a list of texts and images.
Content = str | list[Fields]


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Call:
    id: str | None
    name: str
    arguments: str


@dataclass(frozen=True)
class Result:
    id: str | None
    name: str | None
    content: Content


# `Fields` is a content part of the chat API.
Part = Fields | Reasoning | Call | Result


def id_of(fields: Fields) -> str | None:
    given = first_value(fields, _IDS)
    if (
        isinstance(given, list) and given
    ):  # Microsoft's frameworks list a run's id, then the call's.
        given = given[-1]
    return str(given) if given else None


def read_part(block: object) -> list[Part] | None:
    """Return None for a part of no known kind."""
    if isinstance(block, str):
        return [text_part(block)]
    if not isinstance(block, dict):
        return None
    kind, fields = _opened(block)
    if kind in _MARKS or "cache_point" in fields:
        return []
    in_chat_form = isinstance(block.get(kind), str if kind == "refusal" else dict)
    if kind in _CHAT_PARTS and block.get("type") == kind and in_chat_form:
        return [block]
    if _REASONING.fullmatch(kind) or fields.get("thought") is True:
        thoughts = [plain_content(fields[key]) for key in _THOUGHTS if fields.get(key)]
        return [Reasoning(text_of(thought)) for thought in thoughts]
    if is_result(block):
        return [_result(kind, fields)]
    # Vercel's UI messages have the tool's name in the part's type.
    typed_by_name = kind.startswith("tool_") and "tool_call_id" in fields
    if _CALL.fullmatch(kind) or typed_by_name or (not kind and _has_arguments(fields)):
        return _call(kind, fields)
    if _MEDIA.fullmatch(kind):
        return [_image(kind, fields)]
    match fields:
        case {"source": {"type": "text", "data": str(text)}}:
            context = [fields[key] for key in ("title", "context") if fields.get(key)]
            return [text_part("\n".join(map(text_of, [*context, text])))]
        case {"part_kind": "user-prompt", "content": list(blocks)}:
            return read_parts(blocks)
        case {"part_kind": "retry-prompt", "content": errors}:
            return [text_part(text_of(errors))]
    text = first_value(fields, _TEXTS)
    if isinstance(text, dict):
        text = first_value(text, _TEXTS)
    return [text_part(text)] if _TEXT.fullmatch(kind) and isinstance(text, str) else None


def is_result(block: Fields) -> bool:
    kind, fields = _opened(block)
    if not kind:
        return bool(fields.get("call_id")) and not _has_arguments(fields)
    return bool(_RESULT.fullmatch(kind) or (kind == "retry_prompt" and fields.get("tool_name")))


def read_parts(blocks: Sequence[object]) -> list[Part]:
    parts = []
    for block in blocks:
        if (read := read_part(block)) is None:
            kind = _opened(block)[0] if isinstance(block, dict) else ""
            if kind and _TEXT.fullmatch(kind):
                raise lost(f'a "{kind}" part that was logged without its text')
            raise lost(f'a "{kind}" part' if kind else "a part of no known kind")
        parts += read
    return parts


def read_call(call: object) -> list[Part]:
    """Read an item of a list of calls, which need not say that it is a call."""
    if not isinstance(call := parsed(call), dict):
        raise lost("a tool call that is no object")
    return _call("", _opened(call)[1])


def plain_content(value: Any) -> Content:
    """Return one text unless there are images, as many chat templates need of a system or a tool.

    A tool may return any JSON, so what is not wholly a list of parts is sent as JSON.
    """
    match value:
        case {"parts": list(blocks)} if value.keys() <= {"parts", "role"}:
            value = blocks
        case {"type": "text" | "json" | "content" | "error-text" | "error-json", "value": inner}:
            return plain_content(inner) if value["type"] == "content" else text_of(inner)
        case {"type": "text", "text": str(text)} if len(value) == 2:
            return text
    if not isinstance(value, list) or not all(map(_is_content, value)):
        return text_of(value)
    blocks = [text_of(one["json"]) if _is_json(one) else one for one in value]
    parts = [part for part in read_parts(blocks) if isinstance(part, dict)]
    if all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


def text_part(text: str) -> Fields:
    return {"type": "text", "text": text}


def _is_json(block: object) -> TypeGuard[Fields]:
    return isinstance(block, dict) and block.keys() == {"json"}


def _is_content(block: object) -> bool:
    if not isinstance(block, dict) or _is_json(block):
        return isinstance(block, str | dict)
    kind, fields = _opened(block)
    if _MEDIA.fullmatch(kind) and kind != "file":
        return True
    given = [key for key, value in fields.items() if value is not None and not is_label(key)]
    if kind == "document" and "source" in given:
        return True
    if not kind:
        return fields.keys() in ({"text"}, {"cache_point"})
    return bool(_TEXT.fullmatch(kind)) and given in ([], ["text"], ["content"])


def _opened(block: Fields) -> tuple[str, Fields]:
    """Return a part's kind, and its fields together with those of any wrapper inside it."""
    fields = snake_keys(block)
    kind = first_value(fields, _KINDS) or fields.get("$type")
    kind = snake_case(kind) if isinstance(kind, str) else ""
    for key in (*_WRAPPERS, *([kind] if kind == "custom" else [])):
        if isinstance(fields.get(key), dict):
            inner_kind, inner = _opened(fields.pop(key))
            # What is inside a call or a result is the tool's own.
            wrapped = key in ("message_content", "reasoning_content") and inner_kind
            return kind or wrapped or key, fields | inner
    return kind, fields


def _has_arguments(fields: Fields) -> bool:
    return bool(first_value(fields, _NAMES)) and first_value(fields, _ARGUMENTS) is not None


def _call(kind: str, fields: Fields) -> list[Part]:
    """A call that a provider ran is named by its kind, and may hold its result."""
    name = first_value(fields, _NAMES)
    if name is None and not re.fullmatch(r"|(tool|function)(_call|_use)?", kind):
        name = str(fields.get("type", kind)).removesuffix("_call").removeprefix("tool-")
    if not isinstance(name, str) or not name:
        raise lost("a tool call with no name")
    arguments = first_value(fields, _ARGUMENTS)
    if arguments is None:
        known = (*_NAMES, *_OUTPUTS)
        given = ((key, value) for key, value in fields.items() if value is not None)
        arguments = {key: value for key, value in given if key not in known and not is_label(key)}
    call = Call(id_of(fields), name, _as_json(arguments))
    if (output := first_value(fields, _OUTPUTS)) is None:
        return [call]
    return [call, Result(call.id, name, plain_content(output))]


def _as_json(arguments: object) -> str:
    """vLLM parses the arguments for the chat template, and refuses what is not JSON."""
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            if not arguments or isinstance(json.loads(arguments), dict):
                return arguments
    found = parsed(arguments)
    return text_of(found if isinstance(found, dict) else {"input": arguments})


def _result(kind: str, fields: Fields) -> Result:
    may_be_empty = kind == "tool_result" and "tool_use_id" in fields  # As in Anthropic's API.
    if fields.keys().isdisjoint(_OUTPUTS) and not may_be_empty:
        raise lost("a tool's result that was logged without its text")
    origin = fields.get("origin")  # Haystack repeats the call.
    call = snake_keys(origin) if isinstance(origin, dict) else fields
    output, name = first_value(fields, _OUTPUTS), first_value(call, _NAMES)
    content = "" if output is None else plain_content(output)
    return Result(id_of(call), name if isinstance(name, str) else None, content)


def _image(kind: str, fields: Fields) -> Fields:
    if isinstance(source := fields.get("source"), dict):
        fields = fields | snake_keys(source)
    media_type = first_value(fields, ("mime_type", "media_type", "image_mimetype"))
    is_image = "image" in f"{kind} {media_type} {fields.get('modality')}"
    if not is_image or not isinstance(url := first_value(fields, _LOCATIONS), str):
        raise lost(f'a "{kind}" part')
    if ":" not in url[:20]:
        url = f"data:{media_type or 'image/' + str(fields.get('format', 'jpeg'))};base64,{url}"
    return {"type": "image_url", "image_url": {"url": url}}
