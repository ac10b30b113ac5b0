"""The requests of a run, beside its examples: which wait for an answer, and which are held out."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..measure.client.spec import LoadSpec, route_of
from ..measure.client.stream import UNSTREAMED
from ..workloads import Prompt
from ..workloads.fields import text_of
from .folder import DataOptions
from .trainer.examples import Examples

DEFAULT_ANSWER_TOKENS = 512
# One conversation in ten is held out, up to a limit.
_ONE_IN, _MAX_HELD_OUT = 10, 200
_CHARACTERS_PER_TOKEN = 3  # This is low, so that the estimate of memory errs on the high side.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS requests (
    digest BLOB UNIQUE, conversation INTEGER, waits INTEGER, tokens INTEGER, turns TEXT);
CREATE INDEX IF NOT EXISTS by_conversation ON requests (conversation);
"""


@dataclass(frozen=True)
class Request:
    number: int
    conversation: int
    # A single prompt, or several turns that each need the answer to the previous one.
    turns: list[Prompt]


class Requests:
    def __init__(self, examples: Examples, options: DataOptions) -> None:
        self.examples, self._db, self._options = examples, examples.db, options
        self._db.executescript(_SCHEMA)

    def conversation_of(self, prompt: Prompt) -> int:
        """A digest of the first question, which all turns and copies of a conversation share.

        It does not depend on the other requests, so what one run has trained on is never held out
        by a later run with more traffic.
        """
        asking = (one for one in prompt.messages if one["role"] == "user")
        content = next(asking, prompt.messages[0]).get("content")
        text = str(content) if prompt.raw else text_of(content)
        question = " ".join(text.casefold().split())
        return int.from_bytes(_digest([self._options.seed, question])[:7])

    def add(self, turns: Sequence[Prompt], conversation: int, waits: bool) -> tuple[int, bool]:
        """Return the request's number, and whether it is new."""
        load = self.load(turns)
        asked = json.dumps([load.body(place) for place in range(len(turns))], ensure_ascii=False)
        tokens = len(asked) // _CHARACTERS_PER_TOKEN + sum(map(load.length, turns))
        digest = _digest([[one.messages, one.extra, one.raw] for one in turns])
        row = digest, conversation, waits, tokens, json.dumps([vars(one) for one in turns])
        new = self._db.execute(
            "INSERT OR IGNORE INTO requests VALUES (?, ?, ?, ?, ?)", row
        ).rowcount
        query = "SELECT rowid FROM requests WHERE digest = ?"
        return self._db.execute(query, [digest]).fetchone()[0], bool(new)

    def load(
        self, turns: Sequence[Prompt], default_tokens: int = DEFAULT_ANSWER_TOKENS
    ) -> LoadSpec:
        options = self._options
        return LoadSpec(
            options.model,
            list(map(_streamable, turns)),
            options.max_tokens,
            options.temperature,
            options.chat,
            default_tokens=default_tokens,
        )

    def split(self) -> int:
        """Hold conversations out, and return how many there are in all."""
        (count,) = self._db.execute("SELECT count(DISTINCT conversation) FROM requests").fetchone()
        choose = "INSERT INTO held_out SELECT DISTINCT conversation FROM requests"
        tenth = f"{choose} WHERE conversation % ? = 0 ORDER BY conversation LIMIT ?"
        if not self._db.execute(tenth, [_ONE_IN, min(_MAX_HELD_OUT, count // 2)]).rowcount:
            self._db.execute(f"{choose} ORDER BY conversation LIMIT 1")
        self._db.commit()
        return int(count)

    def waiting(self) -> Iterator[Request]:
        """The order is random, except that a held-out request is first, to be sure of an answer."""
        order = "conversation != (SELECT min(conversation) FROM held_out), conversation"
        numbers = self._db.execute(f"SELECT rowid FROM requests WHERE waits ORDER BY {order}")
        return (self._get(number) for (number,) in numbers.fetchall())

    def count_waiting(self) -> int:
        return int(self._db.execute("SELECT count() FROM requests WHERE waits").fetchone()[0])

    def settle(self, request: Request) -> None:
        self._db.execute("UPDATE requests SET waits = 0 WHERE rowid = ?", [request.number])

    def tokens(self, with_waiting: bool) -> tuple[int, int]:
        """Count the tokens of all examples and of the longest, guessing those that wait."""
        waiting = "SELECT tokens FROM requests WHERE waits AND ?"
        sizes = f"SELECT length FROM examples UNION ALL {waiting}"
        query = f"SELECT total(length), coalesce(max(length), 0) FROM ({sizes})"
        total, longest = self._db.execute(query, [with_waiting]).fetchone()
        return int(total), int(longest)

    def count_by_key(self, max_length: int) -> tuple[dict[str, int], dict[str, int]]:
        """Each key's examples that are trained on, and those whose prompt is too long."""
        rows = self._db.execute(
            "SELECT json_extract(turns, '$[0].key_name') AS name, "
            "total(prompt_length + 1 < ?1 AND examples.conversation NOT IN held_out), "
            "total(prompt_length + 1 >= ?1) FROM requests "
            "LEFT JOIN examples ON request = requests.rowid WHERE name NOT NULL GROUP BY name",
            [max_length],
        ).fetchall()
        trained = {name: int(count) for name, count, _ in rows}
        return trained, {name: int(count) for name, _, count in rows if count}

    def write_held_out(self, path: Path) -> None:
        """Write them as a workload. Those with an answer come first, in the trainer's order."""
        rows = self._db.execute(
            "SELECT requests.rowid, max(length - prompt_length) AS answer FROM requests "
            "LEFT JOIN examples ON request = requests.rowid "
            "WHERE requests.conversation IN held_out GROUP BY 1 "
            "ORDER BY answer IS NULL, requests.conversation, 1"
        )
        with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            for number, answer in rows:
                first = self._get(number).turns[0]  # A later turn needs a live answer.
                body = self.load([first]).body(0)
                line = {"route": f"/v1{route_of(body)}", "arrived_at": first.arrived_at}
                line |= {"key_name": first.key_name} if first.key_name else {}
                usage = {"completion_tokens": answer and answer * body.get("n", 1)}
                file.write(json.dumps(line | {"usage": usage, "body": body}) + "\n")

    def _get(self, number: int) -> Request:
        query = "SELECT conversation, turns FROM requests WHERE rowid = ?"
        conversation, turns = self._db.execute(query, [number]).fetchone()
        return Request(number, conversation, [Prompt(**one) for one in json.loads(turns)])


def _streamable(prompt: Prompt) -> Prompt:
    """The target's answers are streamed, so a beam search is answered as a plain request."""
    dropped = (*UNSTREAMED, *(["n"] if prompt.extra.get("use_beam_search") else []))
    return replace(prompt, extra={k: v for k, v in prompt.extra.items() if k not in dropped})


def _digest(value: Any) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()
