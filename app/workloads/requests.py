"""Turn one record into the requests that replay it."""

import json
import re
from collections import Counter
from dataclasses import replace
from typing import TypeGuard

from ..recording.format import VERSION
from . import logs
from .answers import expected_answer
from .conversations import (
    CONTEXTS,
    HISTORIES,
    Turns,
    are_ids,
    raw_prompts,
    take_requests,
    take_system,
)
from .faults import (
    LONGEST_RECORD,
    NOT_UTF_8,
    BadFile,
    BadRecord,
    NoRequest,
    lost,
    require_kept,
    require_unredacted,
    too_long,
)
from .fields import MESSAGES, SYSTEM, Fields, first_key, number_of, object_of, words
from .messages import require_calls, user_message
from .prompt import CHAT_ONLY, Conversation, Prompt
from .settings import (
    SETTINGS,
    chat_settings,
    is_bookkeeping,
    other_fields,
    with_chat_tools,
    with_groups,
)
from .times import TIMES, Clock

# A record with one of these fields is a line of a log, and not a whole conversation.
_LOG_FIELDS = words("model stream response usage call_type trace_id request_id")
# A fine-tuning file has these settings too, so they do not show that a record is one request.
_CONVERSATION_SETTINGS = {"tools", "parallel_tool_calls", "chat_template_kwargs", "documents"}
# Even in a data set, whose other columns may be anything, these fields are part of the prompt.
_PROMPT_PARTS = (
    *(*HISTORIES, *CONTEXTS),
    *words("intermediate_steps agent_scratchpad previous_input_messages suffix preamble"),
)
# Each of these fields stands for text that only the first server has.
_REFERENCES = words("previous_response_id cached_content")
# JSON can hold these values, and the gateway takes them, but a client cannot send them.
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_FINITE = {"Infinity": 1e300, "-Infinity": -1e300, "NaN": 0}
# A request with one of these statuses would be refused again. A timeout depends on the load.
_REFUSED = (400, 422)


class Converter:
    """Converts the records of one file, in their order."""

    def __init__(self, clock: Clock) -> None:
        # How many recorded requests are sent as token ids, by the model whose ids they are.
        self.sent_as_tokens: Counter[str] = Counter()
        self._clock = clock
        self._turns = Turns()

    def prompts_of(self, record: object, where: str, unsent: set[str]) -> list[Prompt]:
        """Return at least one, or raise. Fields that cannot be replayed are added to `unsent`."""
        if isinstance(record, BadRecord):
            raise record
        if _is_recorded(record, where):
            return self._recorded(record, where, unsent)
        return self._converted(record, where, unsent)

    def _converted(self, record: object, where: str, unsent: set[str]) -> list[Prompt]:
        request, *around = layers = logs.layers_of(record)
        route = logs.route_of(layers)
        fields = {key: value for key, value in request.items() if key not in TIMES + logs.LENGTHS}
        logged = bool(around or route or first_key(fields, _LOG_FIELDS))
        if not logged and "messages" not in fields and fields.pop("n", None):
            unsent.add("n")  # In a table it is more often the row's number.
        settings = chat_settings(fields, set()).keys()
        one_request = bool(logged or first_key(request, TIMES) or settings - _CONVERSATION_SETTINGS)
        # A data set's `prompt` is for the chat template, but one beside a model is a completion's.
        plain = not first_key(fields, (*MESSAGES, *SYSTEM, "context", "tools"))
        if not route and plain and {"prompt", "model"} <= fields.keys() and (settings or around):
            route = "completions"
        # Only a bare list of messages may end in its own answer. Elsewhere that is an agent's step.
        bare = not (around or route) and first_key(fields, MESSAGES)
        answered = bare and not first_key(fields, ("output", "response", "continue_final_message"))

        system = take_system(fields, around)
        kind, requests = take_requests(
            fields, system, route, self._turns, unsent, one_request=one_request
        )
        extra = chat_settings(fields, unsent, name_unknown=not logs.is_export(fields))
        for outer in around:
            extra = chat_settings(outer, unsent) | extra
        extra = with_chat_tools(extra, unsent)
        # The last request of a conversation has all the others in it.
        whole = requests[-1:] if kind == "conversation" else requests
        _require_whole(whole, [fields, *around], route)
        if kind == "single" and requests[0][-1]["role"] == "assistant":
            if route == "messages":  # Anthropic's API continues an assistant's last message.
                extra |= {"continue_final_message": True, "add_generation_prompt": False}
            elif answered and len(requests[0]) > 1:
                requests[0].pop()
        _require_sendable([whole, extra], where)

        count, are_turns = len(requests), kind in ("conversation", "follows")
        answer = next(filter(None, (expected_answer(one.get("answer")) for one in layers)), None)
        length = next(filter(None, map(logs.answer_length, layers)), None)
        arrived_at = self._clock.arrival_of(layers, where)
        return [
            Prompt(
                messages,
                _place(where, "turn" if are_turns else "prompt", number, count),
                answer if number == count else None,
                extra,
                # A log's usage is the sum over a request's prompts and its `n` answers.
                answer_tokens=length and max(1, length // (count * extra.get("n", 1))),
                arrived_at=arrived_at,
                conversation=where if are_turns and count > 1 else None,
                raw=kind == "raw",
                follows=kind == "follows" and number > 1,
                key_name=_key_name(layers[-1]),
            )
            for number, messages in enumerate(requests, 1)
        ]

    def _recorded(self, line: Fields, where: str, unsent: set[str]) -> list[Prompt]:
        """Read a line of `serve --record`. A gateway has served it, so it is not bad for its shape.

        A chat or completions request is sent as it came. Another is converted to chat, or else
        sent as the tokens that the engine got.
        """
        try:
            tokens = [prompt["token_ids"] for prompt in line["prompts"]]
            lengths = [
                max((len(answer["token_ids"]) for answer in prompt["answers"]), default=0) or None
                for prompt in line["prompts"]
            ]
        except (KeyError, TypeError):
            raise BadRecord('"prompts" is not as the gateway wrote it. Copy it again.') from None
        if (status := line.get("status")) in _REFUSED or (status == 500 and not any(lengths)):
            raise NoRequest(f"the gateway answered this request with HTTP {status}.")
        # A lone surrogate becomes "?", as it does when the gateway tokenizes a prediction.
        text = _LONE_SURROGATE.sub("?", json.dumps(line["body"], ensure_ascii=False))
        route, body = str(line.get("route")), json.loads(text, parse_constant=_FINITE.get)
        try:
            if route.endswith(("/completions", "/batch")):
                prompts = _as_they_came(route, body, unsent)
            else:
                prompts = self._converted({"route": route, "body": body}, where, unsent)
        except BadRecord:
            if not tokens or not all(map(are_ids, tokens)):
                raise
            unsent.clear()
            extra = {k: v for k, v in chat_settings(body, set()).items() if k not in CHAT_ONLY}
            prompts = [_raw(ids, extra) for ids in tokens]
            self.sent_as_tokens[str(line.get("target"))[:100]] += 1
        if line.get("adapter"):
            unsent.add("adapter")
        return [
            replace(
                prompt,
                where=_place(where, "prompt", number, len(prompts)),
                answer_tokens=lengths[number - 1] if len(lengths) == len(prompts) else None,
                arrived_at=number_of(line.get("arrived_at")),
                key_name=_key_name(line),
                in_flight=line["in_flight"] if type(line.get("in_flight")) is int else None,
            )
            for number, prompt in enumerate(prompts, 1)
        ]


def _key_name(line: Fields) -> str | None:
    name = line.get("key_name")
    return name[:64] if name and isinstance(name, str) else None


def _place(where: str, noun: str, number: int, count: int) -> str:
    return f"{where}, {noun} {number}" if count > 1 else where


def _require_whole(requests: list[Conversation], layers: list[Fields], route: str | None) -> None:
    """Raise if a part of the prompt is among the fields that are left in `layers`."""
    require_unredacted(requests)
    left = other_fields(layers[0])
    references = [first_key(group, _REFERENCES) for one in layers for group in with_groups(one)]
    if route == "responses":
        references.append(first_key(left, ("conversation", "prompt")))
    if reference := next(filter(None, references), None):
        raise lost(f'the text that "{reference}" stands for')
    require_kept({key: left[key] for key in _PROMPT_PARTS if key in left}, requests)
    for outer in layers[1:] if route is None else ():
        # Around a request, an object such as `context` is the logger's own.
        given = (key for key in _PROMPT_PARTS if key in outer and not object_of(outer[key]))
        require_kept({key: outer[key] for key in given}, requests)
    # All of a generation's input was given to the model, whatever the names of its fields.
    depth = next((depth for depth, layer in enumerate(layers) if logs.TRACED in layer), 0)
    for layer in layers[:depth]:
        require_kept(other_fields(layer), requests, only_prose=True)
    for messages in requests if route is None else ():
        require_calls(messages)
        if not any(message["content"] for message in messages):
            raise BadRecord("every message is empty. Log the requests with their content.")


def _require_sendable(body: object, where: str) -> None:
    try:
        text = json.dumps(body, ensure_ascii=False, allow_nan=False)
        text.encode()
    except UnicodeEncodeError:
        raise BadRecord(NOT_UTF_8) from None
    except ValueError:
        raise BadRecord("this request holds NaN or Infinity. Give a number.") from None
    if len(text) > LONGEST_RECORD + 1024:  # Parquet's reader has no limit of its own.
        raise too_long(where)


def _is_recorded(record: object, where: str) -> TypeGuard[Fields]:
    if not isinstance(record, dict) or "version" not in record:
        return False
    if "arrived_at" not in record and not where.startswith("requests-"):
        return False
    if isinstance(version := record["version"], int) and version > VERSION:
        raise BadFile(
            f"{where}: this recording has format version {version}, and this release reads up to "
            f"{VERSION}. Upgrade Draftgate."
        )
    return isinstance(record.get("body"), dict) and isinstance(record.get("prompts"), list)


def _as_they_came(route: str, body: Fields, unsent: set[str]) -> list[Prompt]:
    given = {key: value for key, value in body.items() if value is not None}
    if "max_completion_tokens" in given and "/chat/" in route:
        given["max_tokens"] = given.pop("max_completion_tokens")
    extra = {key: value for key, value in given.items() if key in SETTINGS}
    # vLLM takes "2" for 2, but the client calculates with these numbers.
    extra |= {k: v for k, v in chat_settings(extra, set()).items() if type(v) in (int, float)}
    others = given.keys() - {*extra, "messages", "prompt", "prompt_embeds"}
    unsent.update(key for key in others if not is_bookkeeping(key))
    if "/chat/" not in route:
        if given.get("suffix"):
            raise BadRecord('"suffix" is not replayed. Take this request out.')
        embeds = given.get("prompt_embeds") or []
        embeds = embeds if isinstance(embeds, list) else [embeds]
        texts = raw_prompts(given.get("prompt")) if given.get("prompt") or not embeds else []
        embedded = [_raw("", extra | {"prompt_embeds": one}) for one in embeds]
        return [*embedded, *(_raw(text, extra) for text in texts)]
    batch = given.get("messages") if route.endswith("/batch") else [given.get("messages")]
    if not (batch and isinstance(batch, list) and all(map(_is_chat, batch))):
        raise BadRecord('"messages" is not as the gateway took it. Copy the recording again.')
    if route.endswith("/batch") and extra.get("tools"):
        extra["tool_choice"] = "none"  # That is the default on the batch route only.
    return [Prompt(messages, "", extra=extra) for messages in batch]


def _is_chat(messages: object) -> bool:
    if not messages or not isinstance(messages, list):
        return False
    return all(isinstance(message, dict) and "role" in message for message in messages)


def _raw(prompt: object, extra: Fields) -> Prompt:
    return Prompt([user_message(prompt)], "", extra=extra, raw=True)
