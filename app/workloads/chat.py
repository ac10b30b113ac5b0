"""Put the parts of each turn into chat messages, and pair each result with its call."""

from typing import Any

from .fields import Fields
from .parts import Call, Part, Reasoning, Result, text_part
from .prompt import Conversation


class Chat:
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
        """True if it goes on with the last message, as a call does with the text before it."""
        role = "user" if parts and isinstance(parts[0], dict) else "assistant"
        last = self.messages[-1] if self.messages else {}
        goes_on = bool(parts) and isinstance(parts[0], Call) and last.get("role") == role
        self.add({"role": role, "content": None}, parts, goes_on=goes_on, keep_empty=False)
        return goes_on

    def add(
        self, blank: Fields, parts: list[Part], *, goes_on: bool = False, keep_empty: bool = True
    ) -> None:
        """A user's turn may hold results, and in chat those are messages before it."""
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
                message["reasoning"] = "\n".join(
                    filter(None, [message.get("reasoning"), part.text])
                )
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


def _with_part(content: Any, part: Fields) -> Any:
    if not content:
        return part["text"] if part["type"] == "text" else [part]
    return [*([text_part(content)] if isinstance(content, str) else content), part]
