"""The records of JSON Lines, of a JSON list, or of a list inside an object.

A record that is laid out on lines of its own is parsed whole, so a fault costs only that record.
Anything larger is streamed through ijson.
"""

import itertools
import json
import re
from collections import deque
from collections.abc import Iterator, Sequence
from decimal import Decimal
from string import ascii_letters
from typing import Any

import ijson  # type: ignore[import-untyped]

from ..utils.files import PIECE
from .faults import LONGEST_RECORD, NOT_UTF_8, SHAPES, BadFile, BadRecord, too_long
from .fields import PROMPT_FIELDS, Fields, object_of, words
from .messages import is_conversation

# A line's number and its text. A very long line comes in several pieces, with the same number.
Piece = tuple[int, str]
# Each record with its place in the file. A `BadRecord` stands for one that could not be parsed.
Rows = Iterator[tuple[str, Any]]

_DECODER = json.JSONDecoder()
_BETWEEN_RECORDS = ",]} \t\n"
# Where an API's page or a batch keeps its records.
_LIST_KEYS = words(
    "requests data rows items records logs results observations traces examples instances "
    "prompts questions"
)
# Python writes these two words as numbers, and ijson refuses them. So it is given a number that
# is too large for a float in place of each, and inside a string the word is put back.
_STAND_INS = {"NaN": "9.2718281828e31415", "Infinity": "9.1414213562e31415"}
# ijson 3.6 crashes the process on an integer of over 4,300 digits. So this mark breaks up long
# runs of digits: in a number it is a syntax error, and from a string it is taken out again.
_BREAK = "~2718281828~"


def is_json(head: str) -> bool:
    """Whether a file that starts so is JSON. A prompt that only begins with JSON is text."""
    lines = [line.strip() for line in head.split("\n", 10)[:10] if line.strip()]
    if 2 * sum(line.startswith('{"') and line.endswith("}") for line in lines) > len(lines):
        return True  # The first line of a log may be cut, or be a banner.
    if not re.match(r'[\[\s]*\{\s*"|\[\s*"', head := head.lstrip()):
        return False
    try:
        return head[_DECODER.raw_decode(head)[1] :].lstrip(" \t")[:1] in '\n,[]{"'
    except (ValueError, RecursionError):
        return True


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
    source = _Source(pieces)
    for number, first in source:
        if not first.strip(_BETWEEN_RECORDS):
            continue
        block = take(source.block(number, first), PIECE)
        text = "".join(piece for _, piece in block)
        # An indented list is always streamed, so that each of its items has its own line number.
        if len(text) < PIECE and first.strip() != "[":
            try:
                values = list(_values(text))
            except (ValueError, RecursionError) as error:
                goes_on = isinstance(error, json.JSONDecodeError) and error.pos == len(error.doc)
                if not (goes_on or len(block) > 1 or first.lstrip().startswith("[")):
                    yield f"line {number}", _invalid(error)
                    continue
            else:
                for value in values:
                    yield from _unwrapped(f"line {number}", value)
                continue
        source.put_back(block)
        yield from _Stream(source).rows()


def _values(text: str) -> Iterator[Any]:
    while text := text.lstrip(_BETWEEN_RECORDS):
        if not text.startswith(("{", "[", '"')):
            raise ValueError("expecting a record")
        value, end = _DECODER.raw_decode(text)
        yield value
        text = text[end:]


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


def _invalid(error: Exception) -> BadRecord:
    if isinstance(error, UnicodeError):
        return BadRecord(NOT_UTF_8)
    cause = getattr(error, "msg", str(error)).partition("\n")[0][:80].removesuffix(" at")
    return BadRecord(
        f"this is not valid JSON ({cause.rstrip('.')}). {SHAPES} "
        "Plain prompts, one to a line, go in a .txt file."
    )


def _for_ijson(text: str) -> bytes:
    text = re.sub("[0-9][0-9]{1999}", rf"\g<0>{_BREAK}", text)
    for word, stand_in in _STAND_INS.items():
        text = text.replace(word, stand_in)
    return text.encode(errors="surrogatepass")


def _from_ijson(value: Any) -> Any:
    if not isinstance(value, str):
        return float(value) if isinstance(value, Decimal) else value
    for word, stand_in in _STAND_INS.items():
        value = value.replace(stand_in, word)
    return value.replace(_BREAK, "")


class _Source(Iterator[Piece]):
    """The pieces of a file. Those that were read too far are put back, since it may be a pipe."""

    def __init__(self, pieces: Iterator[Piece]) -> None:
        self._pieces = pieces
        self._unread: deque[Piece] = deque()

    def __next__(self) -> Piece:
        return self._unread.popleft() if self._unread else next(self._pieces)

    def put_back(self, pieces: Sequence[Piece]) -> None:
        self._unread.extendleft(reversed(pieces))

    def block(self, number: int, first: str) -> Iterator[Piece]:
        """Yield the line just read, or the indented object that it opens up to its last brace."""
        yield number, first
        closing = first.replace("{", "}").rstrip() if first.strip() == "{" else None
        for line, text in self:
            if line != number and closing is None:
                self.put_back([(line, text)])
                return
            yield line, text
            number, closing = line, None if closing is None or text.startswith(closing) else closing

    def skip_record(self, number: int, first: str) -> None:
        """Skip the line just read. If it opens a record, skip to the next that is as far out."""
        is_open, indent = first.rstrip().endswith(("{", "[")), len(first) - len(first.lstrip())
        for line, text in self:
            opens = text.lstrip(_BETWEEN_RECORDS).startswith(("{", "["))
            if line != number and (not is_open or (opens and text[: indent + 1].strip())):
                self.put_back([(line, text)])
                return


class _Stream:
    """Reads one value through ijson. After a fault, it leaves the source at the next record."""

    def __init__(self, source: _Source) -> None:
        self._source = source
        self._events = self._parse()
        self._line = 0
        self._is_open, self._is_cut = True, False
        # The pieces of the record that is being read, their size, and its number in its list.
        self._held: list[Piece] = []
        self._size = self._item = 0
        self._between_items = False
        self._last_item_line = 0

    def rows(self) -> Rows:
        try:
            for event, value in self._events:
                self._is_open, self._item = True, 0
                if event == "start_array":
                    yield from self._items()
                elif event == "start_map":
                    yield from self._object()
                else:
                    yield self._where, self._value(event, value)
                self._is_open = False
                self._start_record()
        except (ijson.JSONError, ValueError, ArithmeticError, RecursionError) as error:
            yield from self._recover(_invalid(error))

    @property
    def _where(self) -> str:
        line = self._line if self._between_items else self._held[0][0]
        return f"line {line}, item {self._item}" if self._item else f"line {line}"

    def _start_record(self) -> None:
        self._held, self._size, self._between_items = self._held[-1:], 0, False

    def _items(self) -> Rows:
        where, self._between_items = self._where, True
        for number, event in enumerate(self._until("end_array"), 1):
            self._start_record()
            self._item = number
            item = self._value(*event)
            if number == 1 and _is_message(item):
                yield from _unwrapped(where, [item, *self._value("start_array")])
                break
            yield self._where, item
            self._item, self._between_items, self._last_item_line = number + 1, True, self._line
        self._start_record()
        self._item = self._last_item_line = 0

    def _object(self) -> Rows:
        where, is_page = self._where, False
        record: Fields = {}
        for _, key in self._until("end_map"):
            event, value = next(self._events)
            if event == "start_array" and key in _LIST_KEYS and _may_be_page(record):
                is_page = True
                yield from self._items()
            else:
                record[_from_ijson(key)] = self._value(event, value)
        if not (is_page and _may_be_page(record)):
            yield where, record

    def _value(self, event: str, value: Any = None) -> Any:
        if event == "start_map":
            keys = self._until("end_map")
            return {self._value(*key): self._value(*next(self._events)) for key in keys}
        if event == "start_array":
            return [self._value(*item) for item in self._until("end_array")]
        return _from_ijson(value)

    def _until(self, end: str) -> Iterator[tuple[str, Any]]:
        return itertools.takewhile(lambda event: event[0] != end, self._events)

    def _parse(self) -> Iterator[tuple[str, Any]]:
        """Yield ijson's events a piece at a time, so that `_line` is the line of each."""
        events, letters = ijson.sendable_list(), ""
        parser = ijson.basic_parse_coro(events, multiple_values=True)
        for line, piece in self._source:
            self._held.append((line, piece))
            self._line, self._size = line, self._size + len(piece)
            # A piece may end inside "NaN", so its last letters wait for the next one.
            text = letters + piece
            end = max(len(text.rstrip(ascii_letters)), len(text) - len("Infinity"))
            text, letters = text[:end], text[end:]
            try:
                parser.send(_for_ijson(text) or b" ")
            except Exception:
                yield from events  # The records before a fault are sound.
                raise
            yield from events
            events.clear()
            if self._size > LONGEST_RECORD:
                raise too_long(self._where)
            if not self._is_open and piece.endswith("\n"):
                return
        self._line, self._is_cut = self._line + piece.endswith("\n"), True
        parser.close()

    def _recover(self, fault: BadRecord) -> Rows:
        # The record to skip begins where the item did, or else on the line of the fault.
        start = self._held[-1:] if self._between_items else self._held
        line, text = start[0]
        if not self._is_open and text.rstrip().endswith((",", "]")):
            return  # This was an item of a list that is read line by line, after an earlier fault.
        if not self._is_cut and line == self._last_item_line:
            # The list has several items on this line, so nothing shows where the next one begins.
            raise BadFile(f"{self._where}: {fault}")
        if not self._is_cut and line > self._held[0][0]:
            self._source.put_back(start)  # A comma is missing or spare, so read on line by line.
            return
        yield self._where, fault
        self._source.put_back(start[1:])
        self._source.skip_record(line, text)
