"""One request of a workload."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .fields import Fields, text_of

Conversation = list[Fields]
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

    @property
    def text(self) -> str:
        """The text of the last turn."""
        return text_of(self.messages[-1].get("content"))
