"""The requests in a record of any of the known shapes."""

import contextlib
import json
from dataclasses import dataclass, replace
from typing import Any

from . import logs
from .answers import expected_answer
from .fields import (
    MESSAGES,
    QUESTIONS,
    SYSTEM,
    Fields,
    first_key,
    fold_keys,
    has_only_lengths,
    parsed,
    text_of,
    words,
)
from .losses import is_prose, require_kept
from .messages import chat_messages, is_conversation
from .parts import plain_content
from .prompt import Conversation, Prompt
from .questions import take_context, take_question
from .recordings import raw_prompts
from .records import LONGEST_RECORD, NO_TEXT, SHAPES, BadRecord, NoRequest, too_long
from .settings import chat_settings, with_groups
from .times import TIMES, Clock
from .tools import is_definition, with_chat_tools
from .traces import traced_layers
from .turns import Turns
from .whole import HISTORIES, require_whole

# A record with one of these is a line of a log, and not a whole conversation.
_OF_A_REQUEST = words("model stream response usage call_type trace_id request_id")
# A fine-tuning file has these too.
_OF_A_CONVERSATION = {"tools", "parallel_tool_calls", "chat_template_kwargs", "documents"}


@dataclass(frozen=True)
class _Asked:
    """What a record asks: the messages of each of its requests."""

    requests: list[Conversation]
    # "conversation" and "follows" are turns. "raw" are the prompts of a completions request, and
    # "batch" the conversations of one chat request.
    kind: str = "single"


def layers_of(record: Any) -> list[Fields]:
    """The request first, then each object around it."""
    if not isinstance(record, dict):
        record = {"messages" if is_conversation(record) else "prompt": record}
    outermost = fold_keys(record)
    if not (layers := traced_layers(outermost) or logs.request_layers(outermost)):
        logs.route_of([outermost])  # It raises for a record that asks for no text.
        lengths = has_only_lengths(outermost)
        raise BadRecord(NO_TEXT if lengths else f"there is no prompt here. {SHAPES}")
    return layers


def prompts_of(
    record: Any, where: str, turns: Turns, clock: Clock, unsent: set[str]
) -> list[Prompt]:
    """At least one, or a `BadRecord`. Settings that cannot be replayed are named in `unsent`."""
    layers = layers_of(record)
    route = logs.route_of(layers)
    length = next(filter(None, map(logs.answer_length, layers)), None)
    answer = next(filter(None, (expected_answer(fields.get("answer")) for fields in layers)), None)

    fields = {k: v for k, v in layers[0].items() if k not in (*TIMES, *logs.LENGTHS)}
    logged = bool(len(layers) > 1 or route or first_key(fields, _OF_A_REQUEST))
    if not logged and "messages" not in fields and fields.pop("n", None):
        unsent.add("n")  # In a table it is more often the row's number.
    stated = chat_settings(fields, set(), name_unknown=False).keys()
    one_request = logged or bool(first_key(layers[0], TIMES)) or bool(stated - _OF_A_CONVERSATION)
    if route is None and "prompt" in fields and _is_completion(fields, layers, bool(stated)):
        route = "completions"
    start = _take_system(fields, layers[1:])
    # Only a bare list of messages may end in its own answer. Elsewhere that is an agent's step.
    bare = len(layers) == 1 and route is None and bool(first_key(fields, MESSAGES))
    answered = bare and not first_key(fields, ("output", "response", "continue_final_message"))
    asked = _take_asked(fields, start, route, turns, unsent, one_request=one_request)

    extra = chat_settings(fields, unsent, name_unknown=not logs.is_export(fields))
    for outer in layers[1:]:
        extra = chat_settings(outer, unsent, name_unknown=False) | extra
    extra = with_chat_tools(extra, unsent)
    # The last request of a conversation has all the others in it.
    whole = asked.requests[-1:] if asked.kind == "conversation" else asked.requests
    require_whole(whole, [fields, *layers[1:]], route)
    if asked.kind == "single":
        extra |= _settle_last_answer(asked.requests[0], route, answered)
    _check_sendable(asked, extra, where)

    count = len(asked.requests)
    # A log's usage is the sum over a request's prompts and its `n` answers.
    length = length and max(1, length // (count * extra.get("n", 1)))
    arrived_at = clock.arrival_of(layers, where)
    prompt = Prompt([], where, answer, extra, length, arrived_at, raw=asked.kind == "raw")
    if count == 1:
        return [replace(prompt, messages=asked.requests[0])]
    apart = asked.kind in ("raw", "batch")
    return [
        replace(
            prompt,
            messages=messages,
            where=f"{where}, {'prompt' if apart else 'turn'} {place + 1}",
            answer=answer if place == count - 1 else None,
            conversation=None if apart else where,
            follows=asked.kind == "follows" and place > 0,
        )
        for place, messages in enumerate(asked.requests)
    ]


def _take_system(fields: Fields, around: list[Fields]) -> Conversation:
    """The request's own, or else one that a tracer keeps with the settings."""
    given = {key: fields.pop(key) for key in SYSTEM if key in fields}
    for layer in (fields, *around):
        for group in with_groups(layer):
            for key in (key for key in SYSTEM if key in group and not given):
                # A log's or a tracer's `system` is more often the name of a service or a provider.
                if key != "system" or (group is not layer and is_prose(text_of(group[key]))):
                    given[key] = group[key]
    start = []
    for key, value in given.items():
        listed = parsed(value)
        if is_conversation(listed):
            start += chat_messages(listed, key, set())
            continue
        match listed:
            case {"parts": _} | [{"type": "text"} | {"text": _}, *_]:
                value = listed
        if content := plain_content(value):
            start.append({"role": "system", "content": content})
        require_kept(value, start, key)
    return start


def _is_completion(fields: Fields, layers: list[Fields], has_settings: bool) -> bool:
    """A body that does not name its route. A data set's `prompt` is for the chat template."""
    if first_key(fields, (*MESSAGES, *SYSTEM, "context", "tools")):
        return False
    return "model" in fields and (has_settings or len(layers) > 1)


def _take_asked(
    fields: Fields,
    start: Conversation,
    route: str | None,
    turns: Turns,
    unsent: set[str],
    *,
    one_request: bool,
) -> _Asked:
    """The fields that it uses are removed."""
    if route == "completions" and "prompt" in fields and not is_conversation(fields["prompt"]):
        return _Asked([[_user(prompt)] for prompt in raw_prompts(fields.pop("prompt"))], "raw")
    for key in (key for key in (*MESSAGES, *QUESTIONS) if key in fields):
        as_given = key == "input" and route and not logs.may_encode_input(fields)
        value = fields[key] if as_given else parsed(fields[key])
        listed = key == "turns" or (key in QUESTIONS and isinstance(fields[key], list))
        if listed and _are_texts(value) and not is_conversation(value):
            if key in ("input", "inputs"):
                raise NoRequest("this request generates no text.")
            del fields[key]
            first, *later = value
            first = "\n\n".join([*take_context(fields, first), first])
            return _Asked([[*start, _user(first)], *([_user(text)] for text in later)], "follows")
        if isinstance(value, dict) and is_conversation([value]):
            value = [value]
        if isinstance(value, list) and value and all(map(is_conversation, value)):
            del fields[key]
            batch = [chat_messages(one, key, unsent) for one in value]
            return _Asked([_with_start(start, one, fields) for one in batch], "batch")
        if _are_messages(key, value, fields):
            if key == "contents" and not is_conversation(value):  # Gemini takes a turn's parts.
                value = [_user(value if isinstance(value, list) else fields[key])]
            del fields[key]
            messages = _with_start(start, chat_messages(value, key, unsent), fields)
            if key == "messages":
                return _conversation(messages, None if one_request else turns)
            if key in (*QUESTIONS, "contents"):
                return _conversation(messages, None)
            cut = is_conversation(value) and "from" in value[0]
            return _conversation(_from_first_question(messages) if cut else messages, turns)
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
    requests = turns.requests_of(messages) if turns else [messages]
    if not requests or not requests[0]:
        raise NoRequest("this conversation has no user's turn.")
    return _Asked(requests, "conversation" if turns else "single")


def _with_start(start: Conversation, messages: Conversation, fields: Fields) -> Conversation:
    """Add the record's system prompt and context, and take out tools that are logged as turns."""
    for message in list(messages):
        # Langfuse's LangChain handler logs each tool's definition as a message.
        if message["role"] == "tool" and "tool_call_id" not in message:
            if not is_definition(tool := parsed(message["content"])):
                continue
            given = parsed(fields.get("tools"))
            fields["tools"] = [*(given if isinstance(given, list) else []), tool]
            messages.remove(message)
    asking = next((message for message in messages if message["role"] == "user"), None)
    if asking and isinstance(text := asking["content"], str):
        asking["content"] = "\n\n".join([*take_context(fields, text), text])
    said = [one["content"] for one in messages if one["role"] in ("system", "developer")]
    return [message for message in start if message["content"] not in said] + messages


def _from_first_question(messages: Conversation) -> Conversation:
    """ShareGPT cuts long conversations, so some begin with an answer."""
    for place, message in enumerate(messages):
        if message["role"] == "user" and str(message["content"]).strip():
            return [*(m for m in messages[:place] if m["role"] == "system"), *messages[place:]]
    return []


def _take_history(fields: Fields, unsent: set[str]) -> Conversation:
    """Earlier turns, as messages or as pairs of a question and its answer."""
    key = first_key(fields, HISTORIES)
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


def _settle_last_answer(messages: Conversation, route: str | None, answered: bool) -> Fields:
    """An answer at the end is a prefill in a request. A log may have appended the real one."""
    if messages[-1]["role"] != "assistant":
        return {}
    if route == "messages":
        return {"continue_final_message": True, "add_generation_prompt": False}
    if answered and len(messages) > 1:
        messages.pop()
    return {}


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


def _are_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(t, str) for t in value)


def _user(content: Any) -> Fields:
    return {"role": "user", "content": content}
