"""One prompt, from a record of any of the known shapes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .answers import expected_answer

Conversation = list[dict[str, Any]]

PROMPT_KEYS = ("prompt", "question", "problem")
SHAPES = 'Give each record a "prompt", "question" or "messages".'

_SHARE_GPT_USERS = ("human", "user")
# What in a batch file's body changes the text that the model sees or may write.
_CARRIED = ("tools", "tool_choice", "response_format", "chat_template_kwargs")


@dataclass(frozen=True)
class Prompt:
    messages: Conversation
    # Its place in the file. Outputs name a prompt by this, and so need not quote it.
    where: str
    answer: str | None = None
    # The record's other request fields, as /v1/chat/completions takes them.
    extra: Mapping[str, Any] = field(default_factory=dict)
    # The length of the recorded answer.
    answer_tokens: int | None = None
    # Unix time, in seconds.
    arrived_at: float | None = None
    # The same for turns that are sent one after the other.
    conversation: str | None = None
    # A /v1/completions request, which takes no chat template. Its one message holds text or ids.
    raw: bool = False
    # `messages` holds only the new turn, which follows the previous prompt and its live answer.
    follows: bool = False

    @property
    def text(self) -> str:
        """The last turn."""
        content = self.messages[-1].get("content")
        return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


def prompt_of(record: Any, where: str) -> Prompt | None:
    """None for a ShareGPT conversation that asks nothing. A ValueError says what is wrong."""
    fields = _fold_keys(record) if isinstance(record, dict) else {"prompt": record}
    answer = expected_answer(fields.get("answer"))
    if fields.get("messages") not in (None, ""):
        return Prompt(_messages(fields["messages"]), where, answer)
    if (text := _text(fields)) is not None:
        return Prompt([{"role": "user", "content": text}], where, answer)
    if isinstance(body := fields.get("body"), dict):
        return _batch_request(_fold_keys(body), str(fields.get("url", "")), where)
    if (turns := fields.get("conversations", fields.get("conversation"))) is not None:
        messages = _share_gpt(turns)
        return Prompt(messages, where) if messages else None
    raise ValueError(f"there is no prompt here. {SHAPES}")


def _text(fields: Mapping[str, Any]) -> str | None:
    tests = fields.get("test_list")
    for key in (*PROMPT_KEYS, *(["text"] if tests else [])):
        if not isinstance(text := fields.get(key), str) or not text.strip():
            continue
        if isinstance(tests, list):  # In MBPP, only the tests give the function's name.
            return "\n".join([text, "The code must pass these tests:", *map(str, tests)])
        if key == "problem" and "answer" in fields:  # MATH500's answers are not all numbers.
            return f"{text}\n\nPut the final answer in \\boxed{{}}."
        return text
    return None


def _messages(value: Any) -> Conversation:
    try:
        messages = _objects(json.loads(value) if isinstance(value, str) else value)
    except ValueError:
        messages = None
    if not messages or not all("role" in message for message in messages):
        raise ValueError('"messages" is wrong. List objects with "role" and "content".')
    messages = [message | {"role": _fold(message["role"])} for message in messages]
    while len(messages) > 1 and messages[-1]["role"] == "assistant":
        messages.pop()  # A logged conversation ends with the answer that we are to ask for.
    if any(message["role"] == "user" and message.get("content") is None for message in messages):
        raise ValueError('a user\'s message has no "content". Add its text.')
    return messages


def _batch_request(body: dict[str, Any], url: str, where: str) -> Prompt | None:
    if url.endswith("/responses"):
        asked = body.get("input")
        turns = asked if isinstance(asked, list) else [{"role": "user", "content": asked}]
        if not all(isinstance(t, dict) and isinstance(t.get("content"), str) for t in turns):
            raise ValueError('only plain text is read from "input". Write it as chat "messages".')
        system = [
            {"role": "system", "content": text} for text in [body.get("instructions")] if text
        ]
        return Prompt(_messages([*system, *turns]), where)
    if "messages" not in body and "prompt" not in body:
        raise ValueError("this request generates no text. Keep only chat and completion requests.")
    prompt = prompt_of({key: body.get(key) for key in ("messages", "prompt")}, where)
    return prompt and replace(prompt, extra={key: body[key] for key in _CARRIED if key in body})


def _share_gpt(value: Any) -> Conversation:
    """The first question, as in vLLM's benchmarks, after any system prompt."""
    wrong = '"conversations" is wrong. List objects with "from" and "value".'
    if (turns := _objects(value)) is None:
        raise ValueError(wrong)
    messages = []
    for turn in turns:
        role, text = turn.get("from", turn.get("role")), turn.get("value", turn.get("content"))
        if role is None or not isinstance(text, str):
            raise ValueError(wrong)
        if _fold(role) == "system":
            messages.append({"role": "system", "content": text})
        elif _fold(role) in _SHARE_GPT_USERS and text.strip():
            return [*messages, {"role": "user", "content": text}]
    return []


def _objects(value: Any) -> list[dict[str, Any]] | None:
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return [_fold_keys(item) for item in value]
    return None


def _fold(word: Any) -> str:
    return str(word).strip().lower()


def _fold_keys(record: dict[str, Any]) -> dict[str, Any]:
    return {_fold(key): value for key, value in record.items()}
