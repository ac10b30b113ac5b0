"""Chat messages, from those of any API, agent framework or data set."""

import re
from typing import Any

from .chat import Chat
from .fields import Fields, parsed, snake_case, text_of, words
from .losses import is_label, lost, require_kept
from .parts import (
    Call,
    Part,
    Result,
    first_of,
    id_of,
    is_result,
    named,
    plain_content,
    read_call,
    read_part,
    read_parts,
    text_part,
)
from .prompt import Conversation
from .records import BadRecord
from .reprs import from_repr

_ROLES = {
    **dict.fromkeys(words("user human prompter customer"), "user"),
    **dict.fromkeys(
        words("assistant gpt chatgpt bing bard ai bot chatbot model agent function_call"),
        "assistant",
    ),
    **dict.fromkeys(
        words("tool function observation ipython function_response function_execution_result"),
        "tool",
    ),
    "system": "system",
    "developer": "developer",
}
_ROLE_KEYS = words("role from speaker sender author")
# The class of a message in LangChain and AutoGen, or an event of OpenTelemetry.
_CLASS = re.compile(r"(?:gen_ai\.)?(\w+?)[._]?(?:message(?:_chunk)?)?")
_CONTENT_KEYS = words("content value parts text contents blocks items message")
# Objects that hold some or all of a message's fields.
_WRAPPERS = words("kwargs data message body gen_ai.event.content additional_kwargs")
_CALL_KEYS = words("tool_calls invalid_tool_calls tool_invocations function_call")
_REASONING_KEYS = words("reasoning reasoning_content thinking thought")
_WORD = re.compile(r"[\w.:/+-]{1,40}", re.ASCII)
_OF_A_CALL = re.compile(r"tool|call|action|function")


def is_conversation(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    items = [_opened(item) for item in value]
    return all(isinstance(item, dict) for item in items) and any(
        _role(item) and any(key in item for key in (*_CONTENT_KEYS, "tool_calls")) for item in items
    )


def chat_messages(value: Any, key: str, unsent: set[str]) -> Conversation:
    """A text or a call with no place in them makes a `BadRecord`. A label is named in `unsent`."""
    wrong = BadRecord(f'"{key}" is wrong. List objects with "role" and "content".')
    if not isinstance(value, list):
        raise wrong
    chat = Chat()
    for place, given in enumerate(value):
        if not isinstance(item := _opened(given), dict):
            raise wrong
        start = len(chat.messages)
        if role := _role(item):
            _add_turn(chat, role, item)
        elif (parts := read_part(item)) is not None:  # An item of the Responses API.
            start -= chat.add_item(parts)
        elif isinstance(kind := item.get("type"), str):
            raise lost(f'a "{kind}" item')
        else:
            raise wrong
        added = chat.messages[max(0, start - 1) if chat.merged else max(0, start) :]
        if role and any(message["content"] for message in added):
            item = _without_labels(item, unsent)
        # A result may repeat the name and the arguments of its call.
        answered = [chat.calls if message["role"] == "tool" else [] for message in added]
        require_kept(item, [added, answered], f"{key}[{place}]")
    return chat.messages


def require_calls(messages: Conversation) -> None:
    """A result that nothing asked for shows that the logger has dropped the call."""
    asking: Fields = {}
    for message in messages:
        if message["role"] != "tool":
            asking = message if message["role"] == "assistant" else {}
        # In a data set the call may be the assistant's text. Its result then has no id.
        elif not asking.get("tool_calls") and (
            "tool_call_id" in message or not asking.get("content")
        ):
            raise lost("a tool's result whose call was not logged")


def _opened(item: Any) -> Any:
    """A message's fields, out of any wrapping. What is no message is returned as it is."""
    match item := from_repr(parsed(item)):
        case [str(role), content] if role in ("human", "user", "ai", "assistant", "system"):
            return {"role": role, "content": content}
        case {"lc": _, "id": [*_, str(name)], "kwargs": dict(fields)}:
            item = {"type": name, **fields}
    if not isinstance(item, dict):
        return item
    fields = named(item)
    for key in _WRAPPERS:
        if key in fields and isinstance(inner := parsed(fields[key]), dict):
            inner = _opened(inner)
            if key == "additional_kwargs" and fields.get("tool_calls"):
                # LangChain keeps the provider's spelling of the same calls here.
                inner = {name: value for name, value in inner.items() if name not in _CALL_KEYS}
            differs = (name for name in inner if not is_label(name) and fields.get(name))
            if all(name == key or inner[name] in (None, fields[name]) for name in differs):
                del fields[key]
                fields |= {name: value for name, value in inner.items() if not fields.get(name)}
    return fields


def _role(turn: Fields) -> str | None:
    role = first_of(turn, _ROLE_KEYS)
    if isinstance(role, dict):
        role = first_of(named(role), ("role", "label", "value"))
    if role:
        return str(role).strip().lower().removeprefix("messagerole.")
    kind = first_of(turn, ("type", "event.name"))
    if (match := _CLASS.fullmatch(snake_case(str(kind)))) and match[1] in _ROLES:
        return None if match[1].startswith("function") and "content" not in turn else match[1]
    if "parts" in turn:  # Pydantic AI has a `kind`, and Gemini may leave a user's role out.
        return "assistant" if turn.get("kind") == "response" else "user"
    return None


def _add_turn(chat: Chat, given: str, turn: Fields) -> None:
    # Langfuse's LangChain handler has logged a tool's name as the role of its result.
    role = _ROLES.get(given) or ("tool" if chat.is_called(given) else None)
    if role is None:  # A chat template may leave such a message out.
        raise lost(f'a message of the role "{given}"')
    if turn.get("kind") == "request":
        turn = _take_system_parts(chat, turn)
    contents = [turn[key] for key in _CONTENT_KEYS if turn.get(key) is not None]
    content = next((one for one in contents if one), contents[0] if contents else None)
    blank: Fields = {"role": role, "content": "" if content == "" else None}
    if isinstance(name := turn.get("name"), str) and name:
        blank["name"] = name
    for key in _REASONING_KEYS:
        if isinstance(thought := turn.get(key), str) and thought:
            blank[key if key == "reasoning_content" else "reasoning"] = thought
    parts = _tool_parts(content, turn) if role == "tool" else _parts(content)
    if isinstance(refusal := turn.get("refusal"), str) and refusal:
        parts.append(text_part(refusal))
    # LangChain lists a call beside the content, even if the provider's content has it too.
    inline = [(part.id, part.name) for part in parts if isinstance(part, Call)]
    parts += [
        part
        for part in _calls(turn)
        if not (isinstance(part, Call) and (part.id, part.name) in inline)
    ]
    if content is None and not parts and not blank.keys() & _REASONING_KEYS:
        article = "an" if role == "assistant" else "a"
        raise BadRecord(f'{article} {role}\'s message has no "content". Add its text.')
    chat.add(blank, parts, keep_empty=turn.get("kind") != "request")


def _take_system_parts(chat: Chat, request: Fields) -> Fields:
    """Pydantic AI has the system prompt among a request's parts, and repeats its instructions."""
    parts = request["parts"] if isinstance(request.get("parts"), list) else []
    system = [p for p in parts if isinstance(p, dict) and p.get("part_kind") == "system-prompt"]
    for text in (*(part.get("content") for part in system), request.pop("instructions", None)):
        message = {"role": "system", "content": text_of(text)}
        if text and message not in chat.messages:
            chat.messages.append(message)
    return request | {"parts": [part for part in parts if part not in system]} if parts else request


def _parts(content: Any) -> list[Part]:
    if content is None or content == "":
        return []
    if isinstance(content, dict) and isinstance(content.get("parts"), list):
        content = content["parts"]
    if isinstance(content, list):
        return read_parts(content)
    typed = isinstance(content, dict) and ("type" in content or len(content) == 1)
    return (read_part(content) if typed else None) or [text_part(text_of(content))]


def _tool_parts(content: Any, turn: Fields) -> list[Part]:
    """The content is the result, unless its parts say that they are results or calls."""
    if content is None:
        return []
    if not turn.get("tool_call_id"):
        match parsed(content):
            case [{"function": {"arguments": _}, "id": _}, *_] as calls:  # As Koog logs them.
                return read_parts(calls)
            case [dict(first), *_] as blocks if isinstance(content, list) and is_result(first):
                return read_parts(blocks)
    name = first_of(turn, ("name", "tool_name"))
    return [Result(id_of(turn), name if isinstance(name, str) else None, plain_content(content))]


def _calls(turn: Fields) -> list[Part]:
    parts = []
    for key in _CALL_KEYS:
        calls = parsed(turn.get(key)) or []
        for call in calls if isinstance(calls, list) else [calls]:
            parts += read_call(call) if call else []
    return parts


def _without_labels(turn: Fields, unsent: set[str]) -> Fields:
    """One word beside a message's text, such as its sentiment, is no part of the prompt."""
    labels = [
        key
        for key, value in turn.items()
        if isinstance(value, str) and _WORD.fullmatch(value) and not _OF_A_CALL.search(key)
        if key not in (*_CONTENT_KEYS, *_REASONING_KEYS, "name", "refusal") and not is_label(key)
    ]
    unsent.update(f"messages.{key}" for key in labels)
    return {key: value for key, value in turn.items() if key not in labels}
