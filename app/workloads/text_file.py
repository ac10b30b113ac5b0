"""Text that is read in pieces, and a file with one prompt on each line."""

import io
import itertools
from collections.abc import Iterator
from typing import TextIO

from .records import LONGEST_RECORD, Records, too_long

PIECE = 1 << 16


class Text:
    """`head` shows the format. It is kept and read again, since a pipe cannot be rewound."""

    def __init__(self, file: TextIO) -> None:
        self.head = file.read(PIECE).lstrip("\ufeff")
        self._file = file
        self._unread = io.StringIO(self.head)

    def read(self, size: int) -> str:
        return self._unread.read(size) or self._file.read(size)

    def lines(self) -> Iterator[str]:
        for number in itertools.count(1):
            line = self._unread.readline()
            if not line.endswith("\n"):
                line += self._file.readline(LONGEST_RECORD + 1)
            if len(line) > LONGEST_RECORD:
                raise too_long(f"line {number}")
            if not line:
                return
            yield line.lstrip("\ufeff")  # Each of several joined files has a byte-order mark.


def line_records(text: Text) -> Records:
    for number, line in enumerate(text.lines(), 1):
        if prompt := line.strip():
            yield f"line {number}", prompt
