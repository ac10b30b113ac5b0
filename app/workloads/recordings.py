"""The requests in a line of `serve --record`.

A gateway has served each of them, so none is bad for its shape. A chat or completions request is
sent as it came. Another is converted to chat, or else sent as the tokens that the engine got.
"""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..recording.format import VERSION
from .fields import Fields, is_bookkeeping, number_of
from .prompt import CHAT_ONLY, Prompt
from .records import BadFile, BadRecord, NoRequest
from .settings import SETTINGS, chat_settings

# JSON can hold these, and the gateway takes them, but no other file or client of ours does.
_HALF_A_PAIR = re.compile("[\ud800-\udfff]")
_FINITE = {"Infinity": 1e300, "-Infinity": -1e300, "NaN": 0}
# A request with one of these would be refused again. Others, such as a timeout, depend on the load.
_REFUSED = (400, 422)


def is_recorded(record: Any, where: str) -> bool:
    if not isinstance(record, dict) or "version" not in record:
        return False
    if "arrived_at" not in record and not where.startswith("requests-"):
        return False
    if isinstance(version := record["version"], int) and version > VERSION:
        raise BadFile(
            where,
            f"this recording has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade Draftgate.",
        )
    return isinstance(record.get("body"), dict) and isinstance(record.get("prompts"), list)


def recorded_prompts(
    line: Fields, where: str, unsent: set[str], convert: Callable[[Fields], list[Prompt]]
) -> tuple[list[Prompt], bool]:
    """`convert` reads a request to another API. The flag says that tokens stand in for it."""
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
    route, body, as_tokens = str(line.get("route")), _sendable(line["body"]), False
    try:
        if route.endswith(("/completions", "/batch")):
            prompts = _as_they_came(route, body, unsent)
        else:
            prompts = convert({"route": route, "body": body})
    except BadRecord:
        if not tokens or not all(map(are_ids, tokens)):
            raise
        unsent.clear()
        settings = chat_settings(body, set(), name_unknown=False)
        extra = {key: value for key, value in settings.items() if key not in CHAT_ONLY}
        prompts, as_tokens = [_raw(ids, extra) for ids in tokens], True
    if line.get("adapter"):
        unsent.add("adapter")
    several = len(prompts) > 1
    return [
        replace(
            prompt,
            where=f"{where}, prompt {place + 1}" if several else where,
            answer_tokens=lengths[place] if len(lengths) == len(prompts) else None,
            arrived_at=number_of(line.get("arrived_at")),
        )
        for place, prompt in enumerate(prompts)
    ], as_tokens


def raw_prompts(prompt: Any) -> list[Any]:
    """Each is a text or a list of token ids."""
    prompts = prompt if isinstance(prompt, list) and not are_ids(prompt) else [prompt]
    if not prompts or not all(isinstance(one, str) or are_ids(one) for one in prompts):
        raise BadRecord('"prompt" is wrong. Give a text, token ids, or a list of either.')
    return prompts


def are_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)


def _as_they_came(route: str, body: Fields, unsent: set[str]) -> list[Prompt]:
    given = {key: value for key, value in body.items() if value is not None}
    if "max_completion_tokens" in given and "/chat/" in route:
        given["max_tokens"] = given.pop("max_completion_tokens")
    extra = {key: value for key, value in given.items() if key in SETTINGS}
    # vLLM takes "2" for 2, and we count with these numbers.
    converted = chat_settings(extra, set(), name_unknown=False)
    extra |= {key: value for key, value in converted.items() if type(value) in (int, float)}
    asked = ("messages", "prompt", "prompt_embeds")
    unsent.update(key for key in given.keys() - {*extra, *asked} if not is_bookkeeping(key))
    if "/chat/" not in route:
        if given.get("suffix"):
            raise BadRecord('"suffix" is not replayed. Take this request out.')
        embeds = given.get("prompt_embeds") or []
        embeds = embeds if isinstance(embeds, list) else [embeds]
        texts = raw_prompts(given.get("prompt")) if given.get("prompt") or not embeds else []
        embedded = [_raw("", extra | {"prompt_embeds": one}) for one in embeds]
        return [*embedded, *(_raw(text, extra) for text in texts)]
    conversations = given.get("messages") if route.endswith("/batch") else [given.get("messages")]
    if (
        not conversations
        or not isinstance(conversations, list)
        or not all(map(_is_chat, conversations))
    ):
        raise BadRecord('"messages" is not as the gateway took it. Copy the recording again.')
    if route.endswith("/batch") and extra.get("tools"):
        extra["tool_choice"] = "none"  # That is the default only there.
    return [Prompt(messages, "", extra=extra) for messages in conversations]


def _is_chat(messages: Any) -> bool:
    listed = isinstance(messages, list) and bool(messages)
    return listed and all(isinstance(message, dict) and "role" in message for message in messages)


def _raw(prompt: Any, extra: Fields) -> Prompt:
    return Prompt([{"role": "user", "content": prompt}], "", extra=extra, raw=True)


def _sendable(body: Fields) -> Fields:
    """Half a surrogate pair becomes "?", as it does when the gateway tokenizes a prediction."""
    text = _HALF_A_PAIR.sub("?", json.dumps(body, ensure_ascii=False))
    return dict(json.loads(text, parse_constant=_FINITE.__getitem__))
