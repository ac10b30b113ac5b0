"""What the readers of each format have in common."""

from collections.abc import Iterator
from typing import Any

from ..errors import UsageError

# Characters. A record is held whole, so this bounds the memory that reading takes.
LONGEST_RECORD = 16 << 20
TOO_LONG = f"this record is over the limit of {LONGEST_RECORD >> 20} MiB."
SHAPES = 'Give each record a "prompt", "question", "input", "turns" or "messages".'
NO_TEXT = (
    "this gives the lengths of requests but has no text, and acceptance depends on the text. "
    "Use a workload with prompts, and --rate for the load."
)

# Each record with its place. A `BadRecord` stands for one that could not be parsed.
Records = Iterator[tuple[str, Any]]


class BadRecord(ValueError):
    """The record is skipped. The message is one sentence of cause and one of fix."""


class NoRequest(BadRecord):
    """A sound record that asks for no text. It does not count towards refusing the file."""


class BadFile(UsageError):
    """Reading cannot go on. The reader's caller adds the file's name."""

    def __init__(self, where: str, cause: str) -> None:
        super().__init__(f"{where}: {cause}")


def too_long(where: str) -> BadFile:
    return BadFile(where, f"{TOO_LONG} Remove it, or check the file's line ends and quotes.")
