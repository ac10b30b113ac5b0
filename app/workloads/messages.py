"""Convert the messages of any API, agent framework or data set to those of the chat API."""

import re
from typing import Any

from .faults import BadRecord, is_label, lost, require_kept
from .fields import (
    Fields,
    first_value,
    from_message_repr,
    parsed,
    snake_case,
    snake_keys,
    text_of,
    words,
)
from .parts import (
    Call,
    Content,
    Part,
    Reasoning,
    Result,
    id_of,
    is_result,
    plain_content,
    read_call,
    read_part,
    read_parts,
    text_part,
)
from .prompt import Conversation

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


def user_message(content: object) -> Fields:
    return {"role": "user", "content": content}


def is_conversation(value: object) -> bool:
    if not isinstance(value, list) or not value:
        return False
    items = [_opened(item) for item in value]
    return all(isinstance(item, dict) for item in items) and any(
        _role(item) and any(key in item for key in (*_CONTENT_KEYS, "tool_calls")) for item in items
    )


def chat_messages(value: object, key: str, unsent: set[str]) -> Conversation:
    """Raise if a text or a call has no place in chat. A label that is dropped goes in `unsent`."""
    wrong = BadRecord(f'"{key}" is wrong. List objects with "role" and "content".')
    if not isinstance(value, list):
        raise wrong
    chat = _Chat()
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


def _opened(item: object) -> Any:
    """Return a message's fields, out of any wrapper. What is no message is returned as it is."""
    match item := from_message_repr(parsed(item)):
        case [str(role), content] if role in ("human", "user", "ai", "assistant", "system"):
            return {"role": role, "content": content}
        case {"lc": _, "id": [*_, str(name)], "kwargs": dict(fields)}:
            item = {"type": name, **fields}
    if not isinstance(item, dict):
        return item
    fields = snake_keys(item)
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
    role = first_value(turn, _ROLE_KEYS)
    if isinstance(role, dict):
        role = first_value(snake_keys(role), ("role", "label", "value"))
    if role:
        return str(role).strip().lower().removeprefix("messagerole.")
    kind = first_value(turn, ("type", "event.name"))
    if (match := _CLASS.fullmatch(snake_case(kind))) and match[1] in _ROLES:
        return None if match[1].startswith("function") and "content" not in turn else match[1]
    if "parts" in turn:  # Pydantic AI has a `kind`, and Gemini may leave a user's role out.
        return "assistant" if turn.get("kind") == "response" else "user"
    return None


def _add_turn(chat: "_Chat", given: str, turn: Fields) -> None:
    # Langfuse's LangChain handler has logged a tool's name as the role of its result.
    role = _ROLES.get(given) or ("tool" if chat.is_called(given) else None)
    if role is None:  # A chat template may leave such a message out.
        raise lost(f'a message of the role "{given}"')
    if turn.get("kind") == "request":
        turn = _take_system_parts(chat, turn)
    content = next(filter(None, map(turn.get, _CONTENT_KEYS)), first_value(turn, _CONTENT_KEYS))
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
    parts += [p for p in _calls(turn) if not (isinstance(p, Call) and (p.id, p.name) in inline)]
    if content is None and not parts and not blank.keys() & _REASONING_KEYS:
        article = "an" if role == "assistant" else "a"
        raise BadRecord(f'{article} {role}\'s message has no "content". Add its text.')
    chat.add(blank, parts, keep_empty=turn.get("kind") != "request")


def _take_system_parts(chat: "_Chat", request: Fields) -> Fields:
    """Pydantic AI has the system prompt among a request's parts, and repeats its instructions."""
    parts = request["parts"] if isinstance(request.get("parts"), list) else []
    system = [p for p in parts if isinstance(p, dict) and p.get("part_kind") == "system-prompt"]
    for text in (*(part.get("content") for part in system), request.pop("instructions", None)):
        message = {"role": "system", "content": text_of(text)}
        if text and message not in chat.messages:
            chat.messages.append(message)
    return request | {"parts": [part for part in parts if part not in system]} if parts else request


def _parts(content: object) -> list[Part]:
    if content is None or content == "":
        return []
    if isinstance(content, dict) and isinstance(content.get("parts"), list):
        content = content["parts"]
    if isinstance(content, list):
        return read_parts(content)
    typed = isinstance(content, dict) and ("type" in content or len(content) == 1)
    return (read_part(content) if typed else None) or [text_part(text_of(content))]


def _tool_parts(content: object, turn: Fields) -> list[Part]:
    """The content is the result, unless its parts say that they are results or calls."""
    if content is None:
        return []
    if not turn.get("tool_call_id"):
        match parsed(content):
            case [{"function": {"arguments": _}, "id": _}, *_] as calls:  # As Koog logs them.
                return read_parts(calls)
            case [dict(first), *_] as blocks if isinstance(content, list) and is_result(first):
                return read_parts(blocks)
    name = first_value(turn, ("name", "tool_name"))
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


class _Chat:
    """The messages so far, and the calls that wait for a result."""

    def __init__(self) -> None:
        self.messages: Conversation = []
        self.calls: list[Fields] = []
        # Whether the last turn went into the message before it.
        self.merged = False
        self._waiting: list[Fields] = []
        self._count = 0

    def is_called(self, name: str) -> bool:
        return any(call["function"]["name"].lower() == name for call in self._waiting)

    def add_item(self, parts: list[Part]) -> bool:
        """Return whether the item joined the last message, as a call joins the text before it."""
        role = "user" if parts and isinstance(parts[0], dict) else "assistant"
        last = self.messages[-1] if self.messages else {}
        goes_on = bool(parts) and isinstance(parts[0], Call) and last.get("role") == role
        self.add({"role": role, "content": None}, parts, goes_on=goes_on, keep_empty=False)
        return goes_on

    def add(
        self, blank: Fields, parts: list[Part], *, goes_on: bool = False, keep_empty: bool = True
    ) -> None:
        """Add a turn, whose role and name are in `blank`. A user's results go before its text."""
        last = self.messages[-1] if self.messages else {}
        only_thought = last.keys() == {"role", "content", "reasoning"} and last["content"] is None
        self.merged = blank["role"] == "assistant" and (goes_on or only_thought)
        if blank["role"] != "assistant":
            parts = sorted(parts, key=lambda part: not isinstance(part, Result))
        message = last if self.merged else None
        if message is not None:
            message |= {key: value for key, value in blank.items() if not message.get(key)}
        elif keep_empty and not parts:
            self.messages.append(blank | {"content": blank["content"] or ""})
        for part in parts:
            if isinstance(part, Result):
                self._add_result(part, blank)
                message = None
                continue
            if message is None:
                self.messages.append(message := dict(blank))
            if isinstance(part, Call):
                self._add_call(part, message)
            elif isinstance(part, Reasoning):
                thoughts = filter(None, [message.get("reasoning"), part.text])
                message["reasoning"] = "\n".join(thoughts)
            else:
                message["content"] = _with_part(message["content"], part)

    def _add_call(self, call: Call, message: Fields) -> None:
        if "tool_calls" not in message:
            self.calls, self._waiting = [], []
        self._count += 1
        function = {"name": call.name, "arguments": call.arguments}
        sent = {"id": call.id or f"call_{self._count}", "type": "function", "function": function}
        message["role"] = "assistant"  # A chat template shows no other role's calls.
        message["tool_calls"] = [*message.get("tool_calls", []), sent]
        self.calls.append(sent)
        self._waiting.append(sent)

    def _add_result(self, result: Result, blank: Fields) -> None:
        """Gemini's results, and those of the old `function` role, have a name and no id."""
        matches = [call for call in self._waiting if call["id"] == result.id]
        matches += [call for call in self._waiting if call["function"]["name"] == result.name]
        call = next(iter(matches or self._waiting), None)
        if call:
            self._waiting.remove(call)
        message = {"role": "tool", "content": result.content}
        if name := blank.get("name") or (not call and result.name):
            message["name"] = name
        if call_id := result.id or (call and call["id"]):
            message["tool_call_id"] = call_id
        self.messages.append(message)


def _with_part(content: Content | None, part: Fields) -> Content:
    if not content:
        return part["text"] if part["type"] == "text" else [part]
    return [*([text_part(content)] if isinstance(content, str) else content), part]
