"""One part of a message, as any API or framework spells it: text, an image, a call or a result.

They differ mostly in their names, so each reader lists the names, and not the frameworks.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from .fields import Fields, parsed, snake_case, text_of, words
from .losses import is_label, lost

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
# These mark a place, and hold nothing.
_MARKS = words("cache_point step_start")
_CHAT_PARTS = words("image_url input_audio audio_url video_url file refusal")

_TEXTS = words("text content value refusal code")
_THOUGHTS = words("thinking reasoning text content summary")
_IDS = words("call_id tool_call_id tool_use_id id")
_NAMES = words("name tool_name function_name")
_ARGUMENTS = words("arguments args input tool_args tool_kwargs parameters")
_OUTPUTS = words("response result output content error_text")
_LOCATIONS = words("url uri file_uri image_url image data bytes base64 content")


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
    content: Any


# `Fields` is a content part of the chat API.
Part = Fields | Reasoning | Call | Result


def named(value: Fields) -> Fields:
    """Unlike `fold_keys`, it keeps an empty text, which differs from one that was not logged."""
    return {snake_case(str(key)): item for key, item in value.items()}


def first_of(fields: Fields, keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def id_of(fields: Fields) -> str | None:
    given = first_of(fields, _IDS)
    if isinstance(given, list) and given:  # Microsoft's is a run's id and the call's.
        given = given[-1]
    return str(given) if given else None


def read_part(block: Any) -> list[Part] | None:
    """None for a part of no known kind."""
    if isinstance(block, str):
        return [text_part(block)]
    if not isinstance(block, dict):
        return None
    kind, fields = _opened(block)
    if kind in _MARKS or "cache_point" in fields:
        return []
    if kind in _CHAT_PARTS and _is_chat_part(block, kind):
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
    text = first_of(fields, _TEXTS)
    if isinstance(text, dict):
        text = first_of(text, _TEXTS)
    return [text_part(text)] if _TEXT.fullmatch(kind) and isinstance(text, str) else None


def is_result(block: Fields) -> bool:
    kind, fields = _opened(block)
    if not kind:
        return bool(fields.get("call_id")) and not _has_arguments(fields)
    return bool(_RESULT.fullmatch(kind) or (kind == "retry_prompt" and fields.get("tool_name")))


def read_parts(blocks: list[Any]) -> list[Part]:
    parts = []
    for block in blocks:
        if (read := read_part(block)) is None:
            kind = _opened(block)[0] if isinstance(block, dict) else ""
            if kind and _TEXT.fullmatch(kind):
                raise lost(f'a "{kind}" part that was logged without its text')
            raise lost(f'a "{kind}" part' if kind else "a part of no known kind")
        parts += read
    return parts


def read_call(call: Any) -> list[Part]:
    """An item of a list that holds only calls, so it need not say that it is one."""
    if not isinstance(call := parsed(call), dict):
        raise lost("a tool call that is no object")
    return _call("", _opened(call)[1])


def plain_content(value: Any) -> Any:
    """One text, unless there are images. Many chat templates need that of a system or a tool.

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


def _is_json(block: Any) -> bool:
    return isinstance(block, dict) and block.keys() == {"json"}


def _is_content(block: Any) -> bool:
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


def _is_chat_part(block: Fields, kind: str) -> bool:
    inner = block.get(kind)
    return block.get("type") == kind and isinstance(inner, str if kind == "refusal" else dict)


def _opened(block: Fields) -> tuple[str, Fields]:
    """Its kind, and its fields with those of any object that wraps them."""
    fields = named(block)
    kind = first_of(fields, _KINDS) or fields.get("$type")
    kind = snake_case(kind) if isinstance(kind, str) else ""
    for key in (*_WRAPPERS, *([kind] if kind == "custom" else [])):
        if isinstance(fields.get(key), dict):
            inner_kind, inner = _opened(fields.pop(key))
            # What is inside a call or a result is the tool's own.
            wrapped = key in ("message_content", "reasoning_content") and inner_kind
            return kind or wrapped or key, fields | inner
    return kind, fields


def _has_arguments(fields: Fields) -> bool:
    return bool(first_of(fields, _NAMES)) and first_of(fields, _ARGUMENTS) is not None


def _call(kind: str, fields: Fields) -> list[Part]:
    """A call that a provider ran is named by its kind, and may hold its result."""
    name = first_of(fields, _NAMES)
    if name is None and not re.fullmatch(r"|(tool|function)(_call|_use)?", kind):
        name = str(fields.get("type", kind)).removesuffix("_call").removeprefix("tool-")
    if not isinstance(name, str) or not name:
        raise lost("a tool call with no name")
    arguments = first_of(fields, _ARGUMENTS)
    if arguments is None:
        known = (*_NAMES, *_OUTPUTS)
        given = ((key, value) for key, value in fields.items() if value is not None)
        arguments = {key: value for key, value in given if key not in known and not is_label(key)}
    call = Call(id_of(fields), name, _as_json(arguments))
    if (output := first_of(fields, _OUTPUTS)) is None:
        return [call]
    return [call, Result(call.id, name, plain_content(output))]


def _as_json(arguments: Any) -> str:
    """vLLM parses the arguments for the chat template, and refuses what is not JSON."""
    if isinstance(arguments, str):
        try:
            if not arguments or isinstance(json.loads(arguments), dict):
                return arguments
        except ValueError:
            pass
    found = parsed(arguments)
    return text_of(found if isinstance(found, dict) else {"input": arguments})


def _result(kind: str, fields: Fields) -> Result:
    may_be_empty = kind == "tool_result" and "tool_use_id" in fields  # As in Anthropic's API.
    if fields.keys().isdisjoint(_OUTPUTS) and not may_be_empty:
        raise lost("a tool's result that was logged without its text")
    origin = fields.get("origin")  # Haystack repeats the call.
    call = named(origin) if isinstance(origin, dict) else fields
    output, name = first_of(fields, _OUTPUTS), first_of(call, _NAMES)
    content = "" if output is None else plain_content(output)
    return Result(id_of(call), name if isinstance(name, str) else None, content)


def _image(kind: str, fields: Fields) -> Fields:
    if isinstance(source := fields.get("source"), dict):
        fields = fields | named(source)
    media_type = first_of(fields, ("mime_type", "media_type", "image_mimetype"))
    is_image = "image" in f"{kind} {media_type} {fields.get('modality')}"
    if not is_image or not isinstance(url := first_of(fields, _LOCATIONS), str):
        raise lost(f'a "{kind}" part')
    if ":" not in url[:20]:
        url = f"data:{media_type or 'image/' + str(fields.get('format', 'jpeg'))};base64,{url}"
    return {"type": "image_url", "image_url": {"url": url}}
