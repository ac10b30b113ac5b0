"""One request of a workload."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..request_kinds import declared_kind, sampling_kind
from .fields import Fields, object_of, text_of

Conversation = list[Fields]
# A key's name, and a kind of request.
Group = tuple[str | None, str]
# /v1/completions would ignore these fields, or read them as something else.
CHAT_ONLY = ("tools", "tool_choice", "chat_template_kwargs", "logprobs", "top_logprobs")


@dataclass(frozen=True)
class Prompt:
    messages: Conversation
    # Its place in the file, such as "line 3". Reports name a prompt by this, and do not quote it.
    where: str
    # The right answer, against which `verify` marks the output.
    answer: str | None = None
    # The record's other request fields, as /v1/chat/completions takes them.
    extra: Mapping[str, Any] = field(default_factory=dict)
    # The length of the recorded answer.
    answer_tokens: int | None = None
    # Unix time, in seconds.
    arrived_at: float | None = None
    # Prompts with the same value are turns of one conversation, and are sent one after the other.
    conversation: str | None = None
    # A /v1/completions request, which takes no chat template. Its one message holds text or ids.
    raw: bool = False
    # `messages` holds only the new turn, which follows the previous prompt and its live answer.
    follows: bool = False
    # Only a recording has these: its key's name, and the sequences in the gateway as it arrived.
    key_name: str | None = None
    in_flight: int | None = None

    @property
    def temperature(self) -> object:
        """One that sets none is replayed greedily, or if it was logged at the server's default."""
        return self.extra.get("temperature", 0 if self.arrived_at is None else None)

    @property
    def group(self) -> Group:
        extra = self.extra
        response_format = object_of(extra.get("response_format")) or {}
        structured = (
            extra.get("structured_outputs") or response_format.get("type", "text") != "text"
        )
        return self.key_name, declared_kind(extra) or sampling_kind(
            bool(structured), self.temperature
        )

    @property
    def text(self) -> str:
        """The text of the last turn."""
        return text_of(self.messages[-1].get("content"))
