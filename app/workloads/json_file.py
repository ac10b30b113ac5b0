"""JSON Lines, a JSON list, or a list inside an object. Each is decoded one record at a time."""

import json
import re
from typing import Any

from .fields import ASKING, fold_keys, words
from .messages import is_conversation
from .records import LONGEST_RECORD, SHAPES, BadFile, BadRecord, Records, too_long
from .text_file import PIECE, Text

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
# A gateway has held each of its own records in memory, so this only ends a search for a lost quote.
_LONGEST_RECORDED = 1 << 30


class _TooLong(Exception):
    pass


def is_json(head: str) -> bool:
    """A prompt that only begins with JSON is text."""
    lines = [line.strip() for line in head.split("\n", 10)[:10] if line.strip()]
    if 2 * sum(line.startswith('{"') and line.endswith("}") for line in lines) > len(lines):
        return True  # A log whose first line is cut, or is a banner.
    if not _START.match(head):
        return False
    try:
        _, end = _DECODER.raw_decode(head, len(head) - len(head.lstrip()))
    except (ValueError, RecursionError):
        return True
    return bool(_AFTER_VALUE.match(head, end))


def json_records(text: Text, *, recording: bool) -> Records:
    scanner = _Scanner(text, recording)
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
            value = scanner.value(where)
            yield from [(where, value)] if recording else _unwrapped(where, value)


def _items(scanner: "_Scanner") -> Records:
    number, value = 0, None
    while scanner.skip_gap():
        if scanner.take(_END_OF_LIST):
            return
        number += 1
        where = f"line {scanner.line}, item {number}"
        value = scanner.value(where, in_list=True)
        yield where, value
    if not isinstance(value, BadRecord):
        yield f"line {scanner.line}, item {number + 1}", _invalid("the list does not end")


def _unwrapped(where: str, value: Any) -> Records:
    items = value if isinstance(value, list) else None
    if isinstance(value, dict) and ASKING.isdisjoint(fold_keys(value).keys() - {"prompts"}):
        items = next((value[key] for key in _LIST_KEYS if isinstance(value.get(key), list)), None)
        if items and "id" in value and isinstance(items[0], str):
            items = None  # These are one record's texts, such as the turns of a dialogue.
    if items is None or is_conversation(items):
        yield where, value
    else:
        yield from ((f"{where}, item {number}", item) for number, item in enumerate(items, 1))


def _invalid(cause: str) -> BadRecord:
    return BadRecord(
        f"this is not valid JSON ({cause}). {SHAPES} "
        "Plain prompts, one to a line, go in a .txt file."
    )


class _Scanner:
    """A window on the text. No streaming JSON library gives lines, or goes on after a fault."""

    def __init__(self, text: Text, recording: bool) -> None:
        self.line = 1
        self._text, self._recording = text, recording
        self._longest = _LONGEST_RECORDED if recording else LONGEST_RECORD
        self._window, self._place = "", 0
        # What precedes the place on its line, or None if that is more than white space.
        self._indent: str | None = ""

    def skip_gap(self) -> bool:
        """False at the end of the text."""
        while True:
            if len(self._window) - self._place < PIECE // 4:  # The patterns need to see ahead.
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
        if self._recording or not _LIST_IN_OBJECT.match(self._window, self._place):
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
            value, end = self._decode(self._longest)
        except _TooLong:
            raise too_long(where) from None
        except (ValueError, RecursionError) as error:
            fault = _invalid(getattr(error, "msg", "too large").removesuffix(" at"))
            if in_list and self._indent is None and not _is_cut(error):
                # Nothing shows where the next item begins.
                raise BadFile(where, str(fault)) from error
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
            if end - self._place > self._longest:
                raise _TooLong
            if not _AFTER_VALUE.match(self._window, end):
                raise json.JSONDecodeError("Extra data", "", 0)
            return value, end

    def _skip_record(self) -> None:
        """One line, or an indented object up to the bracket that closes it."""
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
        if len(self._window) - self._place < PIECE // 4:
            self._read_more()

    def _move(self, place: int) -> None:
        self.line += self._window.count("\n", self._place, place)
        self._place, self._indent = place, None

    def _read_more(self) -> bool:
        held = len(self._window) - self._place
        if more := self._text.read(max(PIECE, min(held, self._longest - held))):
            self._window, self._place = self._window[self._place :] + more, 0
        return bool(more)


def _is_cut(error: Exception) -> bool:
    """Whether more text could mend it."""
    if not isinstance(error, json.JSONDecodeError) or not error.doc:
        return False
    unterminated = error.msg.startswith("Unterminated string")
    return unterminated or bool(_PART_OF_A_TOKEN.fullmatch(error.doc, error.pos))
