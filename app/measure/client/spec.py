"""The request that a prompt becomes: its record's own fields, unless the run overrides them."""

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...errors import UsageError
from ...workloads import Conversation, Prompt
from ...workloads.prompt import CHAT_ONLY

DEFAULT_MAX_TOKENS = 128

# The first of these that a record has is its limit, as in vLLM.
_LIMITS = ("max_completion_tokens", "max_tokens")
_SET_BY_THE_CLIENT = ("model", "messages", "prompt", "stream", "stream_options")


@dataclass(frozen=True)
class LoadSpec:
    model: str
    prompts: Sequence[Prompt]
    # Where one of these two is None, a request has its record's value, or else the default.
    max_tokens: int | None = None
    temperature: float | None = None
    chat: bool = True
    ignore_eos: bool = False
    # A `max_tokens` for each prompt, which overrides every other limit.
    lengths: Sequence[int] = ()
    # With a new salt, vLLM's prefix cache holds nothing from an earlier run. The requests of a run
    # share it, so a system prompt and a conversation's earlier turns are cached as in production.
    salt: str | None = None
    default_tokens: int = DEFAULT_MAX_TOKENS

    @classmethod
    def of_messages(
        cls, model: str, conversations: Sequence[Conversation], max_tokens: int, **more: Any
    ) -> "LoadSpec":
        prompts = [Prompt(one, f"prompt {n}") for n, one in enumerate(conversations, 1)]
        return cls(model, prompts, max_tokens, **more)

    def prompt(self, number: int) -> Prompt:
        """The prompts are cycled if there are fewer than requests."""
        return self.prompts[number % len(self.prompts)]

    def conversations(self, count: int) -> list[list[int]]:
        """Group the numbers of the first `count` requests by the conversation they belong to."""
        groups: dict[object, list[int]] = {}
        for number in range(count):
            name = self.prompt(number).conversation
            key = number if name is None else (number // len(self.prompts), name)
            groups.setdefault(key, []).append(number)
        return list(groups.values())

    def bodies(self, count: int) -> list[dict[str, Any]]:
        return [self.body(number) for number in range(count)]

    def body(self, number: int, history: Sequence[dict[str, Any]] = ()) -> dict[str, Any]:
        """`history` is the conversation so far, which only a prompt that `follows` needs."""
        lap, place = divmod(number, len(self.prompts))
        prompt = self.prompts[place]
        body = {"model": self.model} | self._kept(prompt)
        body["max_tokens"] = length = self.lengths[place] if self.lengths else self.length(prompt)
        if isinstance(body.get("min_tokens"), int):
            body["min_tokens"] = min(body["min_tokens"], length)
        if self.temperature is not None:
            body["temperature"] = self.temperature
        elif "temperature" not in body and prompt.arrived_at is None and not _samples(body):
            # A logged request that set none ran at the server's default, and so does its replay.
            body["temperature"] = 0
        if self.ignore_eos:  # It is not in OpenAI's API, so other servers may refuse it.
            body["ignore_eos"] = True
        if self.salt:
            # Clients that had salts of their own still do not share the cache.
            tenant = zlib.crc32(repr(body.get("cache_salt")).encode())
            body["cache_salt"] = f"{self.salt}-{tenant:x}-{lap}"
        if "prompt_embeds" in body:
            return body
        if prompt.raw or not self.chat:
            return body | {"prompt": prompt.messages[0]["content"]}
        return body | {"messages": [*(history if prompt.follows else ()), *prompt.messages]}

    def length(self, prompt: Prompt) -> int:
        return self.max_tokens or _own_length(prompt) or self.default_tokens

    def fields_used(self) -> tuple[dict[str, int], dict[str, int]]:
        """Count the records that have each field: first those sent, then those overridden."""
        kept: Counter[str] = Counter()
        overridden: Counter[str] = Counter()
        for prompt in self.prompts:
            sent = self._kept(prompt)
            for name in _own_fields(prompt):
                (kept if name in sent else overridden)[name] += 1
            if _own_length(prompt):
                (overridden if self.max_tokens else kept)["length"] += 1
        return dict(sorted(kept.items())), dict(sorted(overridden.items()))

    def defaults_used(self) -> dict[str, int]:
        """Count the requests that get each default, because no record or flag gives a value."""
        used: Counter[str] = Counter()
        for number, prompt in enumerate(self.prompts):
            if not (self.max_tokens or _own_length(prompt)):
                used[f"length {self.default_tokens}"] += 1
            if self.temperature is None and "temperature" not in _own_fields(prompt):
                sent = "temperature" in self.body(number)
                used["temperature 0" if sent else "the server's temperature"] += 1
        return dict(used)

    def _kept(self, prompt: Prompt) -> dict[str, Any]:
        overridden = [] if self.chat or prompt.raw else [*CHAT_ONLY]
        if self.temperature is not None:
            overridden.append("temperature")
        if self.temperature == 0 and not prompt.extra.get("use_beam_search"):
            # vLLM refuses several greedy answers to one request.
            overridden.append("n")
        if self.ignore_eos:
            overridden.append("ignore_eos")
        return {k: v for k, v in _own_fields(prompt).items() if k not in overridden}


def require_plain_text(prompt: Prompt, workload: str) -> None:
    plain = len(prompt.messages) == 1 and isinstance(prompt.messages[0].get("content"), str)
    if prompt.follows or not (plain or prompt.raw):
        raise UsageError(
            f"{workload}, {prompt.where}: this is a conversation, and "
            "/v1/completions takes plain text. Use --endpoint chat."
        )


def route_of(body: dict[str, Any]) -> str:
    return "/chat/completions" if "messages" in body else "/completions"


def _samples(body: dict[str, Any]) -> bool:
    """Several answers cannot be greedy ones. In a beam search, `n` is the width."""
    return (body.get("n") or 1) > 1 and not body.get("use_beam_search")


def _own_fields(prompt: Prompt) -> dict[str, Any]:
    return {
        name: value
        for name, value in prompt.extra.items()
        if value is not None and name not in (*_LIMITS, *_SET_BY_THE_CLIENT)
    }


def _own_length(prompt: Prompt) -> int | None:
    lengths = (prompt.answer_tokens, *map(prompt.extra.get, _LIMITS))
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)
