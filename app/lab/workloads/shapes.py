"""The requests in a record of any of the known shapes."""

import contextlib
import json
from dataclasses import dataclass, replace
from typing import Any

from . import logs
from .answers import expected_answer
from .fields import MESSAGES, QUESTIONS, Fields, first_key, fold_keys, parsed, words
from .messages import chat_messages, is_conversation, plain_content
from .prompt import Conversation, Prompt
from .questions import take_context, take_question
from .records import LONGEST_RECORD, SHAPES, BadRecord, NoRequest, too_long
from .settings import chat_settings, with_chat_tools
from .turns import Turns

_SYSTEM = words("system system_prompt system_message system_instruction instructions")
# A record with one of these is a line of a log, and not a whole conversation.
_OF_A_REQUEST = words("model stream response usage call_type trace_id request_id")
# A fine-tuning file has these too.
_OF_A_CONVERSATION = {"tools", "parallel_tool_calls", "chat_template_kwargs", "documents"}


@dataclass(frozen=True)
class _Asked:
    """What a record asks: the messages of each of its requests."""

    requests: list[Conversation]
    # "conversation" and "follows" are turns. "raw" are the prompts of a completions request.
    kind: str = "single"


def prompts_of(record: Any, where: str, turns: Turns, unsent: set[str]) -> list[Prompt]:
    """At least one, or a `BadRecord`. Fields that cannot be replayed are named in `unsent`."""
    if not isinstance(record, dict):
        record = {"messages" if is_conversation(record) else "prompt": record}
    outermost = fold_keys(record)
    lengths = logs.recorded_lengths(outermost, where)
    layers = logs.request_layers(outermost)
    route = logs.route_of(layers or [outermost])
    if not layers:
        raise BadRecord(f"there is no prompt here. {SHAPES}")
    arrived_at = logs.arrival_of(layers, unsent)
    length = next(filter(None, map(logs.answer_length, layers)), None)
    answer = next(filter(None, (expected_answer(fields.get("answer")) for fields in layers)), None)

    fields = {k: v for k, v in layers[0].items() if k not in (*logs.TIMES, *logs.LENGTHS)}
    logged = bool(len(layers) > 1 or route or first_key(fields, _OF_A_REQUEST))
    if not logged and "messages" not in fields and fields.pop("n", None):
        unsent.add("n")  # In a table it is more often the row's number.
    stated = chat_settings(fields, set(), name_unknown=False).keys()
    one_request = logged or arrived_at is not None or bool(stated - _OF_A_CONVERSATION)
    if route is None and "prompt" in fields and _is_completion(fields, layers, bool(stated)):
        route = "completions"
    asked = _take_asked(fields, route, turns, unsent, one_request=one_request)

    extra = chat_settings(fields, unsent, name_unknown=not logs.is_export(fields))
    for outer in layers[1:] if lengths is None else ():
        extra = chat_settings(outer, unsent, name_unknown=False) | extra
    extra = with_chat_tools(extra, unsent)
    if asked.kind == "single":
        extra |= _settle_last_answer(asked.requests[0], route, extra)
    _check_sendable(asked, extra, where)

    count = len(asked.requests)
    if lengths is None or len(lengths) != count:
        # A log's usage is the sum over a request's prompts and its `n` answers.
        lengths = [length and max(1, length // (count * extra.get("n", 1)))] * count
    prompt = Prompt([], where, answer, extra, arrived_at=arrived_at, raw=asked.kind == "raw")
    if count == 1:
        return [replace(prompt, messages=asked.requests[0], answer_tokens=lengths[0])]
    return [
        replace(
            prompt,
            messages=messages,
            where=f"{where}, {'prompt' if prompt.raw else 'turn'} {place + 1}",
            answer=answer if place == count - 1 else None,
            answer_tokens=lengths[place],
            conversation=None if prompt.raw else where,
            follows=asked.kind == "follows" and place > 0,
        )
        for place, messages in enumerate(asked.requests)
    ]


def _is_completion(fields: Fields, layers: list[Fields], has_settings: bool) -> bool:
    """A body that does not name its route. A data set's `prompt` is for the chat template."""
    if first_key(fields, (*MESSAGES, *_SYSTEM, "context", "tools")):
        return False
    return "model" in fields and (has_settings or len(layers) > 1)


def _take_asked(
    fields: Fields, route: str | None, turns: Turns, unsent: set[str], *, one_request: bool
) -> _Asked:
    """The fields that it uses are removed."""
    if route == "completions" and "prompt" in fields and not is_conversation(fields["prompt"]):
        return _Asked([[_user(prompt)] for prompt in _raw_prompts(fields.pop("prompt"))], "raw")
    system = [plain_content(fields.pop(key), unsent) for key in _SYSTEM if key in fields]
    start = [{"role": "system", "content": text} for text in system if text]
    for key in (key for key in (*MESSAGES, *QUESTIONS) if key in fields):
        as_given = key == "input" and route and not logs.may_encode_input(fields)
        value = fields[key] if as_given else parsed(fields[key])
        listed = key == "turns" or (key in QUESTIONS and isinstance(fields[key], list))
        if listed and _are_texts(value):
            if key in ("input", "inputs"):
                raise NoRequest("this request generates no text.")
            del fields[key]
            first, *later = value
            first = "\n\n".join([*take_context(fields, first), first])
            return _Asked([[*start, _user(first)], *([_user(text)] for text in later)], "follows")
        if isinstance(value, dict) and is_conversation([value]):
            value = [value]
        if _are_messages(key, value, fields):
            del fields[key]
            messages = _with_start(start, chat_messages(value, key, unsent), fields)
            if key == "messages":
                return _conversation(messages, None if one_request else turns)
            if key in (*QUESTIONS, "contents"):
                return _conversation(messages, None)
            return _conversation(_from_first_question(messages), turns)
        if key in QUESTIONS and isinstance(fields[key], str):
            break
    if logs.is_export(fields) and str(fields.get("input")).startswith('"'):
        with contextlib.suppress(ValueError):  # Langfuse's CSV has even a plain text as JSON.
            fields["input"] = json.loads(fields["input"])
    if (text := take_question(fields)) is None:
        raise BadRecord(f"there is no prompt here. {SHAPES}")
    return _Asked([[*start, *_take_history(fields, unsent), _user(text)]])


def _are_messages(key: str, value: Any, fields: Fields) -> bool:
    if key in QUESTIONS:
        return is_conversation(value) or (key == "input" and isinstance(fields[key], list))
    # A data set may have a column such as `dialogue` beside its prompt.
    return is_conversation(value) or first_key(fields, QUESTIONS) is None


def _conversation(messages: Conversation, turns: Turns | None) -> _Asked:
    if any(message["content"] == "redacted-by-litellm" for message in messages):
        raise BadRecord("LiteLLM has redacted this request. Log with its messages on.")
    requests = turns.requests_of(messages) if turns else [messages]
    if not requests or not requests[0]:
        raise NoRequest("this conversation has no user's turn.")
    return _Asked(requests, "conversation" if turns else "single")


def _with_start(start: Conversation, messages: Conversation, fields: Fields) -> Conversation:
    """Add the record's system prompt and context, and take out tools that are logged as turns."""
    for message in list(messages):
        # Langfuse's LangChain handler logs each tool's definition as a message.
        if message["role"] == "tool" and "tool_call_id" not in message:
            match parsed(message["content"]):
                case {"type": "function", "function": dict()} as tool:
                    given = parsed(fields.get("tools"))
                    fields["tools"] = [*(given if isinstance(given, list) else []), tool]
                    messages.remove(message)
    asking = next((message for message in messages if message["role"] == "user"), None)
    if asking and isinstance(text := asking["content"], str):
        asking["content"] = "\n\n".join([*take_context(fields, text), text])
    return [message for message in start if message not in messages[:1]] + messages


def _from_first_question(messages: Conversation) -> Conversation:
    """ShareGPT cuts long conversations, so some begin with an answer."""
    for place, message in enumerate(messages):
        if message["role"] == "user" and str(message["content"]).strip():
            return [*(m for m in messages[:place] if m["role"] == "system"), *messages[place:]]
    return []


def _take_history(fields: Fields, unsent: set[str]) -> Conversation:
    """Earlier turns, as messages or as pairs of a question and its answer."""
    key = first_key(fields, ("history", "chat_history"))
    history = parsed(fields[key]) if key else None
    if key and is_conversation(history):
        del fields[key]
        return chat_messages(history, key, unsent)
    if key and isinstance(history, list) and all(_are_texts(p) and len(p) == 2 for p in history):
        del fields[key]
        roles = ("user", "assistant")
        pairs = (zip(roles, pair, strict=True) for pair in history)
        return [{"role": role, "content": text} for pair in pairs for role, text in pair]
    return []


def _settle_last_answer(messages: Conversation, route: str | None, extra: Fields) -> Fields:
    """An answer at the end is a prefill in a request. A log may have appended the real one."""
    if messages[-1]["role"] != "assistant" or extra.get("continue_final_message"):
        return {}
    if route == "messages":
        return {"continue_final_message": True, "add_generation_prompt": False}
    while route is None and len(messages) > 1 and messages[-1]["role"] == "assistant":
        messages.pop()
    return {}


def _raw_prompts(prompt: Any) -> list[Any]:
    """Each is a text or a list of token ids."""
    prompts = prompt if isinstance(prompt, list) and not _are_ids(prompt) else [prompt]
    if not prompts or not all(isinstance(one, str) or _are_ids(one) for one in prompts):
        raise BadRecord('"prompt" is wrong. Give a text, token ids, or a list of either.')
    return prompts


def _check_sendable(asked: _Asked, extra: Fields, where: str) -> None:
    messages = asked.requests[-1] if asked.kind == "conversation" else asked.requests
    try:
        text = json.dumps([messages, extra], ensure_ascii=False, allow_nan=False)
        text.encode()
    except UnicodeEncodeError:
        raise BadRecord("this is not UTF-8 text. Save the workload as UTF-8.") from None
    except ValueError:
        raise BadRecord("this request holds NaN or Infinity. Give a number.") from None
    if len(text) > LONGEST_RECORD + 1024:  # Only Parquet's reader lets such a record through.
        raise too_long(where)


def _are_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)


def _are_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(t, str) for t in value)


def _user(content: Any) -> Fields:
    return {"role": "user", "content": content}
