"""CSV, TSV and Excel's Unicode Text."""

import csv
import itertools
import re
from collections.abc import Iterator

from .fields import ASKING, has_only_lengths, snake_case
from .records import LONGEST_RECORD, NO_TEXT, BadFile, BadRecord, Records, too_long
from .text_file import Text

_LINES_ABOVE_HEADER = 100
_QUOTING = "Put a prompt in double quotes, and double those inside it."
# A column's name has up to three words, and no sentence's punctuation.
_LABEL = re.compile(r"(?:(?:[^\W\d]|[#@])(?:[\w.()/-]| (?=\S)){0,40})?(?<!\.)")
# A table of one column has no separator, so its prompts may hold commas with no quotes.
_NO_SEPARATOR = "\x1f"


def is_table(head: str) -> bool:
    """For a file that is not named as one. Under a title, only tabs make a header."""
    lines = [line for line in head.split("\n")[:_LINES_ABOVE_HEADER] if line.strip()]
    for place, line in enumerate(lines[:5]):
        for separator in "\t" if place else "\t,;|":
            cells = _cells(line, separator)
            if not cells or not all(
                _LABEL.fullmatch(cell) and cell.count(" ") < 3 for cell in cells
            ):
                continue
            if len(cells) == 1:
                if not place and snake_case(cells[0]) in ("prompt", "prompts", "question"):
                    return True
            elif _is_header(cells) or (separator == "\t" and not place and all(cells)):
                return True
    return False


def table_records(text: Text) -> Records:
    start, separator, header = _find_header(text.head)
    names = [snake_case(name) for name in header]
    if twice := [name for name in names if name in ASKING and names.count(name) > 1]:
        raise BadFile(f"line {start}", f"two columns are {twice[0]!r}. Rename one.")
    previous_limit = csv.field_size_limit(LONGEST_RECORD)  # It is global, and 128 KiB by default.
    try:
        for number, cells in _rows(text, separator, start):
            where = f"line {number}"
            if cells is None:
                yield where, BadRecord(f"a quotation mark is out of place. {_QUOTING}")
            elif any(map(str.strip, cells[len(names) :])):
                yield where, BadRecord(f"this row has more cells than the header. {_QUOTING}")
            # Files that were joined repeat the header.
            elif (stripped := [cell.strip() for cell in cells]) != header and any(stripped):
                yield where, dict(zip(names, cells, strict=False))
    finally:
        csv.field_size_limit(previous_limit)


def _find_header(head: str) -> tuple[int, str, list[str]]:
    """The first line that names a prompt's column, split by what gives it the most cells."""
    title = None
    for number, line in enumerate(head.split("\n")[:_LINES_ABOVE_HEADER], 1):
        readings = [(separator, _cells(line, separator)) for separator in f"{_NO_SEPARATOR},;\t|"]
        if headers := [reading for reading in readings if _is_header(reading[1])]:
            separator, cells = max(headers, key=lambda reading: len(reading[1]))
            named = [snake_case(cell) for cell in cells if cell]
            if len(named) > 1 or named[0] in ("prompt", "question", "problem", "messages"):
                return number, separator, cells
            # A word such as "Prompts" is a title if a header follows it.
            title = title or (number, separator, cells)
        elif title and line.strip(" ,;\t|"):
            break
    if title:
        return title
    raise BadFile("line 1", _why_no_header(head))


def _why_no_header(head: str) -> str:
    lines = [line for line in head.split("\n")[:_LINES_ABOVE_HEADER] if line.strip()]
    for line, separator in itertools.product(lines[:5], ",;\t|"):
        if has_only_lengths(map(snake_case, _cells(line, separator))):
            return NO_TEXT
    return 'no column is headed "prompt". Add a header row, or give that name to the prompts.'


def _cells(line: str, separator: str) -> list[str]:
    rows = csv.reader([line.lstrip("\ufeff")], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(rows)]


def _is_header(cells: list[str]) -> bool:
    return any(snake_case(cell).rpartition(".")[2] in ASKING for cell in cells)


def _rows(text: Text, separator: str, header_line: int) -> Iterator[tuple[int, list[str] | None]]:
    """Each row below the header with its line. None is a line that a stray quote has spoilt."""
    first = last = size = 0

    def lines() -> Iterator[str]:
        nonlocal last, size
        for last, line in enumerate(text.lines(), 1):
            if last > header_line:
                if (size := size + len(line)) > LONGEST_RECORD:
                    raise too_long(f"line {first}")
                yield line

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        first, size = max(last, header_line) + 1, 0
        try:
            yield first, next(reader)
        except csv.Error:
            yield from ((number, None) for number in range(first, last + 1))
        except StopIteration:
            return
