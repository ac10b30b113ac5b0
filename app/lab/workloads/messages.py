"""Chat messages, from those of the Responses API, Anthropic's, Gemini's and ShareGPT."""

from typing import Any

from .fields import Fields, first_key, fold_keys, is_bookkeeping, parsed, text_of
from .prompt import Conversation
from .records import BadRecord

_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "ai", "bot", "model"), "assistant"),
    "function_call": "assistant",
    "observation": "tool",
}
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "parts", "text")
_KEPT = ("name", "tool_calls", "tool_call_id", "function_call", "reasoning", "reasoning_content")
_CHAT_PARTS = ("image_url", "input_audio", "audio_url", "video_url", "file", "refusal")


def is_conversation(value: Any) -> bool:
    if not isinstance(value, list) or not value or not all(isinstance(v, dict) for v in value):
        return False
    turns = map(fold_keys, value)
    return any(_role(turn) and first_key(turn, _CONTENT_KEYS) for turn in turns)


def chat_messages(value: Any, key: str, unsent: set[str]) -> Conversation:
    """What has no place in a chat message is named in `unsent`."""
    wrong = BadRecord(f'"{key}" is wrong. List objects with "role" and "content".')
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise wrong
    messages: Conversation = []
    for item in value:
        turn = fold_keys(item)
        kind = turn.get("type")
        if role := _role(turn):
            empty = any(item.get(name) == "" for name in _CONTENT_KEYS)
            messages += _from_turn(role, turn, "" if empty else None, unsent)
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": None})
            call = _call(turn.get("call_id"), turn.get("name"), turn.get("arguments", "{}"))
            messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", []), call]
        elif kind == "function_call_output":
            messages.append(_result(turn.get("call_id"), turn.get("output", ""), unsent))
        elif isinstance(kind, str):
            unsent.add(f"{kind} items")
        else:
            raise wrong
    return messages


def plain_content(value: Any, unsent: set[str]) -> Any:
    """One text, unless there is more than text. Many chat templates need that of these roles."""
    match parsed(value):
        case {"parts": blocks} | ([{"type": "text", "text": _}, *_] as blocks):
            value = blocks
    if not isinstance(value, list):
        return text_of(value)
    parts = [part for block in value if (part := _part(block, unsent))]
    if all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


def _role(turn: Fields) -> str | None:
    if key := first_key(turn, _ROLE_KEYS):
        role = str(turn[key]).strip().lower()
    elif turn.get("type") in ("human", "ai", "system", "tool"):  # LangChain.
        role = turn["type"]
    else:
        return "user" if "parts" in turn else None
    return _ROLES.get(role, role)


def _from_turn(role: str, turn: Fields, default: str | None, unsent: set[str]) -> Conversation:
    """Anthropic's tool results are blocks of a user's turn, and chat's are messages before it."""
    key = first_key(turn, _CONTENT_KEYS)
    content = turn[key] if key else default
    if content is None and role == "user":
        raise BadRecord('a user\'s message has no "content". Add its text.')
    message: Fields = {"role": role, "content": content}
    message |= {name: turn[name] for name in _KEPT if turn.get(name)}
    if "tool_calls" in message:
        message["tool_calls"] = _calls(parsed(message["tool_calls"]))
    others = turn.keys() - {key, *_ROLE_KEYS, *_KEPT}
    unsent.update(f"messages.{name}" for name in others if not is_bookkeeping(name))
    if not isinstance(content, list):
        return [message | {"content": content if content is None else text_of(content)}]
    results, parts = [], []
    for block in content:
        match block:
            case {"type": "tool_use"}:
                call = _call(block.get("id"), block.get("name"), block.get("input", {}))
                message["tool_calls"] = [*message.get("tool_calls", []), call]
            case {"type": "tool_result"}:
                results.append(_result(block.get("tool_use_id"), block.get("content", ""), unsent))
            case {"type": "thinking", "thinking": str(thinking)}:
                message["reasoning"] = thinking
            case _ if part := _part(block, unsent):
                parts.append(part)
    if not parts and "tool_calls" not in message:
        return results or [message | {"content": ""}]
    if len(parts) == 1 and parts[0]["type"] == "text":
        return [*results, message | {"content": parts[0]["text"]}]
    return [*results, message | {"content": parts or None}]


def _part(block: Any, unsent: set[str]) -> Fields | None:
    match block:
        case str(text) | {"text": str(text)} | {"source": {"type": "text", "data": str(text)}}:
            return {"type": "text", "text": text}
        case {"image_url": str(url)} | {"type": "image", "source": {"url": str(url)}}:
            return {"type": "image_url", "image_url": {"url": url}}
        case {"type": "image", "source": {"media_type": media_type, "data": data}}:
            return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{data}"}}
        case {"type": kind} if kind in _CHAT_PARTS:
            return dict(block)
        case {"type": kind}:
            unsent.add(f"{kind} content")
            return None
    return {"type": "text", "text": text_of(block)}


def _calls(calls: Any) -> list[Fields]:
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise BadRecord('"tool_calls" is wrong. List objects with "id" and "function".')
    converted = []
    for call in calls:
        function = call["function"] if isinstance(call.get("function"), dict) else call
        arguments = function.get("arguments", function.get("args", {}))
        converted.append(_call(call.get("id"), function.get("name"), arguments))
    return converted


def _call(call_id: Any, name: Any, arguments: Any) -> Fields:
    function = {"name": name, "arguments": text_of(arguments)}
    return {"id": call_id or "call", "type": "function", "function": function}


def _result(call_id: Any, content: Any, unsent: set[str]) -> Fields:
    content = plain_content(content, unsent)
    return {"role": "tool", "tool_call_id": call_id or "call", "content": content}
