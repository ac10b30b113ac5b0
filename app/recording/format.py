"""Format version 1: a folder of JSON Lines files, with one line for each request."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from secrets import token_hex
from typing import Any

from .credentials import remove_credentials

VERSION = 1
FILES = "requests-*.jsonl"
# This matches only what `new_file_name` gives. FILES also matches a user's `requests-2025.jsonl`.
OWN_FILE = re.compile(r"requests-[0-9]{8}T[0-9]{6}\.[0-9]{6}Z-[0-9a-f]{8}\.jsonl")
_OVERHEAD_BYTES = 500


def new_file_name() -> str:
    """The names sort by time, and two gateways can share a folder."""
    return FILES.replace("*", f"{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}-{token_hex(4)}")


# A line has the fields of these two classes, under the same names.
@dataclass
class RecordedAnswer:
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None


@dataclass
class RecordedPrompt:
    # Empty for a prompt that was given as embeddings.
    token_ids: list[int]
    answers: list[RecordedAnswer] = field(default_factory=list)


@dataclass(slots=True)
class Transcript:
    """What is collected while a request runs."""

    body: bytes  # Known to be valid JSON.
    arrived_at: float  # Unix time.
    # Keyed by vLLM's id, which the `n` answers to one prompt share.
    prompts: dict[str, RecordedPrompt] = field(default_factory=dict)

    def add_answer(self, prompt_id: str, token_ids: list[int] | None) -> RecordedAnswer:
        if (prompt := self.prompts.get(prompt_id)) is None:
            prompt = self.prompts[prompt_id] = RecordedPrompt(token_ids or [])
        prompt.answers.append(RecordedAnswer())
        return prompt.answers[-1]

    @property
    def size(self) -> int:
        """An estimate of its bytes in memory, which are more than those of its line."""
        tokens = sum(
            len(prompt.token_ids) + sum(len(answer.token_ids) for answer in prompt.answers)
            for prompt in self.prompts.values()
        )
        return _OVERHEAD_BYTES + len(self.body) + 40 * tokens


def encode(transcript: Transcript, fields: Mapping[str, object]) -> bytes:
    prompts = list(transcript.prompts.values())
    head = {"version": VERSION, "arrived_at": round(transcript.arrived_at, 4), **fields}
    start = json.dumps(head | {"prompts": prompts}, separators=(",", ":"), default=vars).encode()
    return b'%s,"body":%s}\n' % (start[:-1], _one_line(transcript.body))


def _one_line(body: bytes) -> bytes:
    """The body as one line of UTF-8, without its credentials."""
    repeats_a_name = False

    def as_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal repeats_a_name
        repeats_a_name |= len(fields := dict(pairs)) < len(pairs)
        return fields

    fields = json.loads(body, object_pairs_hook=as_dict)
    # If a name is repeated, only its last value was checked, so the others must not be copied.
    changed = remove_credentials(fields) or repeats_a_name
    if isinstance(salt := fields.get("cache_salt"), str):
        # A salt is a secret. Its digest keeps the same requests apart in a replay.
        fields["cache_salt"] = hashlib.sha256(salt.encode(errors="replace")).hexdigest()
    elif not changed and body.startswith(b"{") and b"\0" not in body:
        # Copying is cheaper than encoding. In JSON, a raw line end is only white space.
        return body.replace(b"\n", b" ").replace(b"\r", b" ")
    return json.dumps(fields, separators=(",", ":")).encode()
