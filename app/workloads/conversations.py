"""What a request asks: a question with its context, a list of messages, or a whole conversation."""

from collections import OrderedDict
from string import ascii_uppercase
from typing import Any, Literal

from .faults import BadRecord, NoRequest, is_prose, require_kept
from .fields import (
    MESSAGES,
    QUESTIONS,
    SYSTEM,
    Fields,
    first_key,
    list_of,
    parsed,
    text_of,
    unquoted,
    words,
)
from .logs import NO_PROMPT, NO_TEXT, is_export, may_encode_input
from .messages import chat_messages, is_conversation, user_message
from .parts import plain_content
from .prompt import Conversation
from .settings import is_tool_definition, with_groups

CONTEXTS = words("context contexts retrieved_contexts passage passages document article")
HISTORIES = words("history chat_history message_history conversation_history")
# Each request lists all the messages before it, so memory grows with the square of this number.
_MOST_TURNS = 1000
_REMEMBERED = 100_000

# How the requests of one record belong together:
#   single        There is one request.
#   conversation  Each is a turn, with the logged history.
#   follows       Each is a turn, which follows the server's own answer to the one before.
#   batch, raw    They are the conversations of one chat request, or the prompts of a completion.
Kind = Literal["single", "conversation", "follows", "batch", "raw"]


class Turns:
    """Splits logged conversations into the requests that made them.

    A log of bare `messages` has a record for each turn, and must not be split again. It shows
    itself only in that one record continues another, so the records' hashes are remembered.
    """

    def __init__(self) -> None:
        self._last_requests: OrderedDict[int, None] = OrderedDict()

    def requests_of(self, messages: Conversation) -> list[Conversation]:
        """Return a request for each answer, and one for a last question that has no answer."""
        ends, digests, digest, asked = [], [], 0, False
        for end, message in enumerate(messages, 1):
            digest = hash((digest, message["role"], str(message["content"])))
            asked |= message["role"] == "user"
            last = end == len(messages)
            answered = not last and messages[end]["role"] == "assistant"
            if message["role"] != "assistant" and (last or (asked and answered)):
                ends.append(end)
                digests.append(digest)
        if not ends:
            return []
        if len(ends) > 1 and digests[-2] in self._last_requests:
            ends = ends[-1:]
        self._last_requests[digests[-1]] = None
        if len(self._last_requests) > _REMEMBERED:
            self._last_requests.popitem(last=False)
        if len(ends) > _MOST_TURNS:
            raise BadRecord(f"this conversation has over {_MOST_TURNS:,} turns. Split it.")
        return [messages[:end] for end in ends]


def take_system(fields: Fields, around: list[Fields]) -> Conversation:
    """Remove and return the request's system prompt, or else find one that a tracer keeps."""
    given = {key: fields.pop(key) for key in SYSTEM if key in fields}
    for layer in (fields, *around):
        for group in with_groups(layer):
            for key in (key for key in SYSTEM if key in group and not given):
                # A log's or a tracer's `system` is more often the name of a service or a provider.
                if key != "system" or (group is not layer and is_prose(text_of(group[key]))):
                    given[key] = group[key]
    system = []
    for key, value in given.items():
        match parsed(value):
            case listed if is_conversation(listed):
                system += chat_messages(listed, key, set())
                continue
            case {"parts": _} | [{"type": "text"} | {"text": _}, *_] as blocks:
                value = blocks
        if content := plain_content(value):
            system.append({"role": "system", "content": content})
        require_kept(value, system, key)
    return system


def take_requests(
    fields: Fields,
    system: Conversation,
    route: str | None,
    turns: Turns,
    unsent: set[str],
    *,
    one_request: bool,
) -> tuple[Kind, list[Conversation]]:
    """Return the messages of each request, and remove the fields that they were made from."""
    if route == "completions" and "prompt" in fields and not is_conversation(fields["prompt"]):
        return "raw", [[user_message(prompt)] for prompt in raw_prompts(fields.pop("prompt"))]
    for key in (key for key in (*MESSAGES, *QUESTIONS) if key in fields):
        given = fields[key]
        value = (
            given if key == "input" and route and not may_encode_input(fields) else parsed(given)
        )
        listed = key == "turns" or (key in QUESTIONS and isinstance(given, list))
        if listed and _are_texts(value) and not is_conversation(value):
            if key in ("input", "inputs"):  # This is a request for embeddings.
                raise NoRequest(NO_TEXT)
            del fields[key]
            first = [*system, user_message(_with_context(fields, value[0]))]
            return "follows", [first, *([user_message(text)] for text in value[1:])]
        if isinstance(value, dict) and is_conversation([value]):
            value = [value]
        if isinstance(value, list) and value and all(map(is_conversation, value)):
            del fields[key]
            return "batch", [_completed(one, key, system, fields, unsent) for one in value]
        if not is_conversation(value):
            if key in QUESTIONS and isinstance(given, str):
                break
            # A data set may have a column such as `dialogue` beside its prompt.
            if first_key(fields, QUESTIONS) and not (key == "input" and isinstance(given, list)):
                continue
            if key == "contents":  # Gemini also takes the parts of one turn.
                value = [user_message(value if isinstance(value, list) else given)]
        del fields[key]
        messages = _completed(value, key, system, fields, unsent)
        single = one_request if key == "messages" else key in (*QUESTIONS, "contents")
        if not single and key != "messages" and is_conversation(value) and "from" in value[0]:
            messages = _from_first_question(messages)
        requests = [messages] if single else turns.requests_of(messages)
        if not requests or not requests[0]:
            raise NoRequest("this conversation has no user's turn.")
        return "single" if single else "conversation", requests
    if is_export(fields) and "input" in fields:
        fields["input"] = unquoted(fields["input"])
    question = user_message(_take_question(fields))
    return "single", [[*system, *_take_history(fields, unsent), question]]


def raw_prompts(prompt: object) -> list[Any]:
    """Return the prompts of a completions request. Each is a text or a list of token ids."""
    prompts = prompt if isinstance(prompt, list) and not are_ids(prompt) else [prompt]
    if not prompts or not all(isinstance(one, str) or are_ids(one) for one in prompts):
        raise BadRecord('"prompt" is wrong. Give a text, token ids, or a list of either.')
    return prompts


def are_ids(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)


def _are_texts(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(t, str) for t in value)


def _completed(
    value: object, key: str, system: Conversation, fields: Fields, unsent: set[str]
) -> Conversation:
    """Convert messages to chat, and add the record's system prompt and context to them."""
    messages = []
    for message in chat_messages(value, key, unsent):
        # Langfuse's LangChain handler logs each tool's definition as a message.
        unpaired = message["role"] == "tool" and "tool_call_id" not in message
        if unpaired and is_tool_definition(tool := parsed(message["content"])):
            fields["tools"] = [*list_of(fields.get("tools")), tool]
        else:
            messages.append(message)
    asking = next((message for message in messages if message["role"] == "user"), None)
    if asking and isinstance(asking["content"], str):
        asking["content"] = _with_context(fields, asking["content"])
    said = [one["content"] for one in messages if one["role"] in ("system", "developer")]
    return [message for message in system if message["content"] not in said] + messages


def _from_first_question(messages: Conversation) -> Conversation:
    """ShareGPT cuts long conversations, so some begin with an answer."""
    for place, message in enumerate(messages):
        if message["role"] == "user" and str(message["content"]).strip():
            return [*(m for m in messages[:place] if m["role"] == "system"), *messages[place:]]
    return []


def _take_history(fields: Fields, unsent: set[str]) -> Conversation:
    """Earlier turns are given as messages, or as pairs of a question and its answer."""
    if (key := first_key(fields, HISTORIES)) is None:
        return []
    if is_conversation(history := parsed(fields[key])):
        del fields[key]
        return chat_messages(history, key, unsent)
    if isinstance(history, list) and all(_are_texts(pair) and len(pair) == 2 for pair in history):
        del fields[key]
        pairs = (zip(("user", "assistant"), pair, strict=True) for pair in history)
        return [{"role": role, "content": text} for pair in pairs for role, text in pair]
    return []


def _take_question(fields: Fields) -> str:
    """Return the text that a data set's row asks, with its instruction, context and choices."""
    tests = parsed(fields.get("test_list"))
    for key in (*QUESTIONS, *(["text"] if tests else [])):
        if isinstance(text := fields.get(key), str) and text.strip():
            break
    else:
        raise BadRecord(NO_PROMPT)
    del fields[key]
    context = _take_texts(fields, text, *CONTEXTS, "documents")
    if key == "instruction":  # Alpaca and Dolly are trained with the task first.
        parts = [text, *context]
    else:
        parts = [*_take_texts(fields, text, "instruction"), *context, text]
    parts += _take_texts(fields, text, "input")
    for name in ("choices", "options"):
        if 1 < len(choices := _choices(parsed(fields.get(name)))) <= len(ascii_uppercase):
            del fields[name]
            parts.append("\n".join(map("{}. {}".format, ascii_uppercase, choices)))
    text = "\n\n".join(parts)
    if isinstance(tests, list):  # In MBPP, only the tests give the function's name.
        return "\n".join([text, "The code must pass these tests:", *map(str, tests)])
    if key == "problem" and "answer" in fields:  # MATH500's answers are not all numbers.
        return f"{text}\n\nPut the final answer in \\boxed{{}}."
    return text


def _with_context(fields: Fields, question: str) -> str:
    return "\n\n".join([*_take_texts(fields, question, *CONTEXTS), question])


def _take_texts(fields: Fields, question: str, *keys: str) -> list[str]:
    """Remove these fields, and return their texts that the question does not already quote."""
    texts: list[str] = []
    for key in (key for key in keys if key in fields):
        value = fields.pop(key)
        passages = value if key == "input" else parsed(value)
        texts += map(text_of, passages) if isinstance(passages, list) else [text_of(value)]
    return [text for text in texts if text.strip() and f"\n{text}\n" not in f"\n{question}\n"]


def _choices(value: object) -> list[object]:
    """Choices are a list, ARC's columns, or an object by letter. A logged answer's are objects."""
    if isinstance(value, dict):
        value = list(value.values()) if all(len(key) == 1 for key in value) else value.get("text")
    if isinstance(value, list) and all(isinstance(one, str | int | float) for one in value):
        return value
    return []
