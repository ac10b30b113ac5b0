"""Format version 1: a folder of JSON Lines files, with one line for each request."""

import hashlib
import json
from dataclasses import dataclass, field
from datetime import UTC, datetime
from secrets import token_hex
from typing import Any

VERSION = 1
FILES = "requests-*.jsonl"
_OVERHEAD_BYTES = 500


def new_file_name() -> str:
    """The names sort by time, and two gateways can share a folder."""
    return FILES.replace("*", f"{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}-{token_hex(4)}")


@dataclass(slots=True)
class RecordedAnswer:
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None


@dataclass(slots=True)
class RecordedPrompt:
    # Empty for a prompt that was given as embeddings.
    token_ids: list[int]
    answers: list[RecordedAnswer] = field(default_factory=list)


@dataclass(slots=True)
class Transcript:
    """What is collected while a request runs."""

    # JSON that has parsed.
    body: bytes
    # Unix time.
    arrived_at: float
    # By vLLM's id, which the `n` answers to one prompt share.
    prompts: dict[str, RecordedPrompt] = field(default_factory=dict)

    def add_answer(self, prompt_id: str, token_ids: list[int] | None) -> RecordedAnswer:
        if (prompt := self.prompts.get(prompt_id)) is None:
            prompt = self.prompts[prompt_id] = RecordedPrompt(token_ids or [])
        prompt.answers.append(RecordedAnswer())
        return prompt.answers[-1]

    @property
    def size(self) -> int:
        """About the bytes of memory that it holds, which is more than its line has."""
        tokens = sum(
            len(prompt.token_ids) + sum(len(answer.token_ids) for answer in prompt.answers)
            for prompt in self.prompts.values()
        )
        return _OVERHEAD_BYTES + len(self.body) + 40 * tokens


def encode(transcript: Transcript, fields: dict[str, Any]) -> bytes:
    prompts = [
        {
            "token_ids": prompt.token_ids,
            "answers": [
                {"token_ids": answer.token_ids, "finish_reason": answer.finish_reason}
                for answer in prompt.answers
            ],
        }
        for prompt in transcript.prompts.values()
    ]
    head = {"version": VERSION, "arrived_at": round(transcript.arrived_at, 4), **fields}
    start = json.dumps(head | {"prompts": prompts}, separators=(",", ":")).encode()
    return b'%s,"body":%s}\n' % (start[:-1], _one_line(transcript.body))


def _one_line(body: bytes) -> bytes:
    # Parsing holds the GIL, so a plain body is copied. In JSON, a raw line end is only white space.
    may_hold_secret = any(sign in body for sign in (b"api_key", b"cache_salt", b"\\u00"))
    if not may_hold_secret and body.startswith(b"{") and b"\0" not in body:
        return body.replace(b"\n", b" ").replace(b"\r", b" ")
    fields = json.loads(body)
    fields.pop("api_key", None)  # Some clients repeat their key here.
    if isinstance(salt := fields.get("cache_salt"), str):
        # A salt is a secret. Its digest keeps the same requests apart in a replay.
        fields["cache_salt"] = hashlib.sha256(salt.encode(errors="replace")).hexdigest()
    return json.dumps(fields, separators=(",", ":")).encode()
