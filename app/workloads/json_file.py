"""The records of JSON Lines, of a JSON list, or of a list inside an object, one at a time.

`json` decodes each record, and `_Scanner` only finds where it begins. ijson cannot take its place:
it gives no line numbers, stops at the first fault, refuses NaN, and can crash on a long integer.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from .faults import LONGEST_RECORD, SHAPES, BadFile, BadRecord, too_long
from .fields import PROMPT_FIELDS, Fields, object_of, words
from .messages import is_conversation

# A line's number and its text. A very long line comes in several pieces, with the same number.
Piece = tuple[int, str]
# Each record with its place in the file. A `BadRecord` stands for one that could not be parsed.
Rows = Iterator[tuple[str, Any]]

_DECODER = json.JSONDecoder()
# Files that were joined with no newline have a byte-order mark within a line.
_GAP = re.compile(r"[\s\ufeff,]*")
_START = re.compile(r'\s*(?:[\[\s]*\{\s*"|\[\s*")')
_AFTER_VALUE = re.compile(r'[ \t]*(?:[\n\ufeff,\[\]{"]|\Z)')
_PART_OF_A_TOKEN = re.compile(r"[\w\\.+-]{0,12}\s*")
# A list of records, and not a list of messages, which is one record.
_LIST = re.compile(r'\[(?!\s*\{\s*"(?:role|from|content)")(?=\s*(?:[\[\]{"]|\Z))')
_END_OF_LIST = re.compile(r"\]")
# Where an API's page or a batch keeps its records.
_LIST_KEYS = words(
    "requests data rows items records logs results observations traces examples instances "
    "prompts questions"
)
_LIST_IN_OBJECT = re.compile(
    rf'\{{[^\[]{{0,400}}?"(?:{"|".join(_LIST_KEYS)})"\s*:\s*\[(?=\s*[{{"])'
)
# An object that holds such a list is decoded whole up to this size, and in pieces above it.
_SMALL = 1 << 20
# The scanner reads this many characters at a time.
_CHUNK = 1 << 16


class _TooLong(Exception):
    pass


def is_json(head: str) -> bool:
    """Whether a file that starts so is JSON. A prompt that only begins with JSON is text."""
    lines = [line.strip() for line in head.split("\n", 10)[:10] if line.strip()]
    if 2 * sum(line.startswith('{"') and line.endswith("}") for line in lines) > len(lines):
        return True  # The first line of a log may be cut, or be a banner.
    if not _START.match(head):
        return False
    try:
        _, end = _DECODER.raw_decode(head, len(head) - len(head.lstrip()))
    except (ValueError, RecursionError):
        return True
    return bool(_AFTER_VALUE.match(head, end))


def take(pieces: Iterator[Piece], size: int) -> list[Piece]:
    """Read pieces until they hold `size` characters, or end."""
    taken = []
    while size > 0 and (piece := next(pieces, None)):
        taken.append(piece)
        size -= len(piece[1])
    return taken


def json_line(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        return _invalid(error)


def json_rows(pieces: Iterator[Piece]) -> Rows:
    scanner = _Scanner(pieces)
    while scanner.skip_gap():
        if scanner.take(_LIST):
            yield from _items(scanner)
        elif scanner.at_large_object() and scanner.take(_LIST_IN_OBJECT):
            yield from _items(scanner)
            scanner.reopen_object()
            if isinstance(rest := scanner.value(f"line {scanner.line}"), BadRecord):
                yield f"line {scanner.line}", rest
        else:
            where = f"line {scanner.line}"
            yield from _unwrapped(where, scanner.value(where))


def _items(scanner: "_Scanner") -> Rows:
    number, value = 0, None
    while scanner.skip_gap():
        if scanner.take(_END_OF_LIST):
            return
        number += 1
        where = f"line {scanner.line}, item {number}"
        value = scanner.value(where, in_list=True)
        yield where, value
    if not isinstance(value, BadRecord):
        yield (
            f"line {scanner.line}, item {number + 1}",
            _invalid("the list does not end"),
        )


def _unwrapped(where: str, value: Any) -> Rows:
    """Yield the records that a list or a page holds, or else the value as one record."""
    items = None
    if isinstance(value, list):
        items = None if value and _is_message(value[0]) and is_conversation(value) else value
    elif isinstance(value, dict) and _may_be_page(value):
        items = next((value[key] for key in _LIST_KEYS if isinstance(value.get(key), list)), None)
        # Beside an id, a list of texts belongs to one record, as the turns of a dialogue do.
        if items and (is_conversation(items) or ("id" in value and isinstance(items[0], str))):
            items = None
    if items is None:
        yield where, value
    else:
        yield from ((f"{where}, item {number}", item) for number, item in enumerate(items, 1))


def _is_message(item: object) -> bool:
    """A list that begins with a message is one record, and not a list of records."""
    return isinstance(item, dict) and next(iter(item), None) in ("role", "from", "content")


def _may_be_page(value: Fields) -> bool:
    """A line of a recording lists its `prompts` before its `body`, and is no page."""
    names = object_of(value).keys() - {"prompts"}
    return PROMPT_FIELDS.isdisjoint(names) and "arrived_at" not in names


def _invalid(error: Exception | str) -> BadRecord:
    cause = getattr(error, "msg", str(error)).partition("\n")[0][:80].removesuffix(" at")
    return BadRecord(
        f"this is not valid JSON ({cause.rstrip('.')}). {SHAPES} "
        "Plain prompts, one to a line, go in a .txt file."
    )


class _Scanner:
    """A window on the text, which moves from one record to the next."""

    def __init__(self, pieces: Iterator[Piece]) -> None:
        self.line = 1
        self._pieces = pieces
        self._window, self._place = "", 0
        # What precedes the place on its line, or None if that is more than white space.
        self._indent: str | None = ""

    def skip_gap(self) -> bool:
        """Move to the next value. Returns False at the end of the text."""
        while True:
            if len(self._window) - self._place < _CHUNK // 4:  # The patterns need to see ahead.
                self._read_more()
            if self._place == len(self._window):
                return False
            gap = _GAP.match(self._window, self._place)
            if not gap or not gap[0]:
                return True
            indent = self._indent
            self._move(gap.end())
            if "\n" in gap[0] or indent is not None:
                self._indent = gap[0].rpartition("\n")[2]

    def take(self, pattern: re.Pattern[str]) -> bool:
        if match := pattern.match(self._window, self._place):
            self._move(match.end())
        return bool(match)

    def at_large_object(self) -> bool:
        start = _LIST_IN_OBJECT.match(self._window, self._place)
        if not start or '"arrived_at"' in start[0]:  # A line of a recording is no page.
            return False
        try:
            self._decode(_SMALL)
        except _TooLong:
            return True
        except (ValueError, RecursionError):
            return self._window.startswith("{\n", self._place)
        return False

    def reopen_object(self) -> None:
        """Make what follows the list an object of its own."""
        self._window, self._place = '{"":0' + self._window[self._place :], 0

    def value(self, where: str, *, in_list: bool = False) -> Any:
        try:
            value, end = self._decode(LONGEST_RECORD)
        except _TooLong:
            raise too_long(where) from None
        except (ValueError, RecursionError) as error:
            fault = _invalid(error)
            if in_list and self._indent is None and not _is_cut(error):
                # Nothing shows where the next item begins.
                raise BadFile(f"{where}: {fault}") from error
            self._skip_record()
            return fault
        self._move(end)
        return value

    def _decode(self, limit: int) -> tuple[Any, int]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._place)
            except json.JSONDecodeError as error:
                if not _is_cut(error):
                    raise
                if len(self._window) - self._place > limit:
                    raise _TooLong from None
                if not self._read_more():
                    raise
                continue
            if end - self._place > LONGEST_RECORD:
                raise _TooLong
            if not _AFTER_VALUE.match(self._window, end):
                raise json.JSONDecodeError("Extra data", "", 0)
            return value, end

    def _skip_record(self) -> None:
        """Skip one line, or an indented object up to the bracket that closes it."""
        indent, opening = self._indent or "", self._window[self._place : self._place + 2]
        self._skip_line()
        if opening in ("{\n", "[\n"):
            inside = (f"{indent} ", f"{indent}\t", f"{indent}}}", "\n", '"')
            while self._window.startswith(inside, self._place):
                self._skip_line()
        self._indent = ""

    def _skip_line(self) -> None:
        while (end := self._window.find("\n", self._place)) < 0:
            self._place = len(self._window)
            if not self._read_more():
                return
        self._move(end + 1)
        if len(self._window) - self._place < _CHUNK // 4:
            self._read_more()

    def _move(self, place: int) -> None:
        self.line += self._window.count("\n", self._place, place)
        self._place, self._indent = place, None

    def _read_more(self) -> bool:
        held = len(self._window) - self._place
        size = max(_CHUNK, min(held, LONGEST_RECORD - held))
        if more := "".join(text for _, text in take(self._pieces, size)):
            self._window, self._place = self._window[self._place :] + more, 0
        return bool(more)


def _is_cut(error: Exception) -> bool:
    """Whether the value may only be cut off, so that more text could mend the error."""
    if not isinstance(error, json.JSONDecodeError) or not error.doc:
        return False
    unterminated = error.msg.startswith("Unterminated string")
    return unterminated or bool(_PART_OF_A_TOKEN.fullmatch(error.doc, error.pos))
