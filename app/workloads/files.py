"""Open a workload's file or folder, and yield its records, whichever format it has."""

import contextlib
import csv
import datetime
import decimal
import gzip
import io
import itertools
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, cast

from ..errors import UsageError
from ..recording.format import FILES
from ..utils.files import PIECE, decode_lines
from .faults import LONGEST_RECORD, BadFile, BadRecord, too_long, why_no_prompt
from .fields import PROMPT_FIELDS, snake_case
from .json_file import Piece, Rows, is_json, json_line, json_rows, take

if TYPE_CHECKING:
    from arro3.core import Array

# The format and a table's header are looked for in this many lines, and this many characters.
_HEAD_LINES, _HEAD_SIZE = 100, 1 << 16
# A gateway has held each of its records in memory, so they need no lower limit.
_LONGEST_RECORDED = 1 << 30
_SEPARATORS = ",;\t|"
# A table of one column has no separator, so its prompts may hold commas with no quotes.
_NO_SEPARATOR = "\x1f"
# A column's name has no sentence's punctuation.
_COLUMN_NAME = re.compile(r"(?:(?:[^\W\d]|[#@])(?:[\w.()/-]| (?=\S)){0,40})?(?<!\.)")
_QUOTING = "Put a prompt in double quotes, and double those inside it."
_STRAY_QUOTE = f"a quotation mark is out of place. {_QUOTING}"
_EXTRA_CELLS = f"this row has more cells than the header. {_QUOTING}"


def read_rows(path: Path) -> Rows:
    if not path.is_dir():
        yield from _file_rows(path)
        return
    if not (files := sorted([*path.glob(FILES), *path.glob(f"{FILES}.gz")])):
        raise UsageError(
            f"The folder {path} has no {FILES} that you can read. "
            "Name a file, or a folder of `draftgate serve --record` as the user who ran it."
        )
    for file in filter(Path.exists, files):  # A running gateway deletes its oldest file.
        yield from ((f"{file.name}, {where}", record) for where, record in _file_rows(file))


def _file_rows(path: Path) -> Rows:
    try:
        with path.open("rb") as file:
            packed = file.peek().startswith(b"\x1f\x8b")
            stream = cast(io.BufferedReader, gzip.GzipFile(fileobj=file)) if packed else file
            name, start = path.name.lower().removesuffix(".gz"), stream.peek(5)
            if name.endswith(".parquet") or start.startswith(b"PAR1\x15"):
                yield from _parquet_rows(stream, path, in_place=path.is_file() and not packed)
            elif start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
                raise UsageError(
                    f"{path} is a spreadsheet or an archive. Save the prompts as UTF-8 CSV."
                )
            elif Path(name).match(FILES):
                lines = _lines(_pieces(stream), _LONGEST_RECORDED)
                yield from ((f"line {n}", json_line(line)) for n, line in lines if line.strip())
            else:
                yield from _text_rows(_pieces(stream), name)
    except BadFile as error:
        raise UsageError(f"{path}, {error}") from error
    except UnicodeDecodeError as error:
        encoding = error.encoding.upper()[:6]
        raise UsageError(f"{path} is not whole {encoding} text. Save it as UTF-8.") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(f"{path} cannot be unpacked ({error}). Copy it again.") from error
    except OSError as error:
        raise UsageError(
            f"Cannot read the workload {path}: {error.strerror}. Check the path."
        ) from error


def _pieces(stream: io.BufferedReader) -> Iterator[Piece]:
    number = 1
    for text in decode_lines(stream):
        yield number, text
        number += text.endswith("\n")


def _lines(pieces: Iterator[Piece], longest: int = LONGEST_RECORD) -> Iterator[Piece]:
    for number, group in itertools.groupby(pieces, lambda piece: piece[0]):
        line = "".join(text for _, text in itertools.islice(group, longest // PIECE + 1))
        if len(line) > longest:
            raise too_long(f"line {number}")
        yield number, line


def _text_rows(pieces: Iterator[Piece], name: str) -> Rows:
    """What a file holds counts for more than its name, since Excel saves a table as .txt."""
    start = take(pieces, _HEAD_SIZE)
    head = "".join(text for _, text in start)[:_HEAD_SIZE]
    pieces, lines = itertools.chain(start, pieces), head.split("\n")[:_HEAD_LINES]
    if is_json(head):
        return json_rows(pieces)
    if name.endswith((".csv", ".tsv")) or _is_table(lines):
        return _table_rows(_lines(pieces), *_find_header(lines))
    if name.endswith(".txt"):
        return ((f"line {n}", line.strip()) for n, line in _lines(pieces) if line.strip())
    return json_rows(pieces)


def _is_table(head: list[str]) -> bool:
    """Whether a file that is not named as a table has a header. Under a title, it needs tabs."""
    for place, line in enumerate([line for line in head if line.strip()][:5]):
        for separator in "\t" if place else _SEPARATORS:
            cells = _cells(line, separator)
            if not all(_COLUMN_NAME.fullmatch(cell) and cell.count(" ") < 3 for cell in cells):
                continue
            if len(cells) == 1:
                if not place and snake_case(cells[0]) in ("prompt", "prompts", "question"):
                    return True
            elif _is_header(cells) or (separator == "\t" and not place and all(cells)):
                return True
    return False


def _find_header(head: list[str]) -> tuple[int, str, list[str]]:
    """Return the number, separator and cells of the first line that names a prompt's column."""
    title, seen = None, list[str]()
    for number, line in enumerate(head, 1):
        splits = {separator: _cells(line, separator) for separator in _NO_SEPARATOR + _SEPARATORS}
        seen += itertools.chain(*splits.values())
        if fitting := [separator for separator, cells in splits.items() if _is_header(cells)]:
            separator = max(fitting, key=lambda one: len(splits[one]))
            named = [snake_case(cell) for cell in splits[separator] if cell]
            if len(named) > 1 or named[0] in ("prompt", "question", "problem", "messages"):
                return number, separator, splits[separator]
            # A word such as "Prompts" is a title if a header follows it, and else the header.
            title = title or (number, separator, splits[separator])
        elif title and line.strip(" " + _SEPARATORS):
            break
    if title:
        return title
    cause = 'no column is headed "prompt". Add a header row, or give that name to the prompts.'
    raise BadFile(f"line 1: {why_no_prompt(map(snake_case, seen), cause)}")


def _cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _is_header(cells: list[str]) -> bool:
    return any(snake_case(cell).rpartition(".")[2] in PROMPT_FIELDS for cell in cells)


def _table_rows(
    lines: Iterator[Piece], header_line: int, separator: str, header: list[str]
) -> Rows:
    names = [snake_case(name) for name in header]
    if twice := [name for name in names if name in PROMPT_FIELDS and names.count(name) > 1]:
        raise BadFile(f"line {header_line}: two columns are headed {twice[0]!r}. Rename one.")
    first = size = 0  # The line on which the current row begins, and its size so far.

    def texts() -> Iterator[str]:
        nonlocal size
        for _, line in itertools.islice(lines, header_line, None):
            if (size := size + len(line)) > LONGEST_RECORD:
                raise too_long(f"line {first}")
            yield line

    reader = csv.reader(texts(), delimiter=separator, skipinitialspace=True, strict=True)
    previous_limit = csv.field_size_limit(LONGEST_RECORD)  # It is global, and 128 KiB by default.
    try:
        while True:
            first, size = header_line + reader.line_num + 1, 0
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error:  # Each line that a stray quote has swallowed counts as bad.
                for number in range(first, header_line + reader.line_num + 1):
                    yield f"line {number}", BadRecord(_STRAY_QUOTE)
                continue
            stripped = [cell.strip() for cell in cells]
            if any(stripped[len(names) :]):
                yield f"line {first}", BadRecord(_EXTRA_CELLS)
            elif any(stripped) and stripped != header:  # Files that were joined repeat the header.
                yield f"line {first}", dict(zip(names, cells, strict=False))
    finally:
        csv.field_size_limit(previous_limit)


def _parquet_rows(stream: io.BufferedReader, path: Path, *, in_place: bool) -> Rows:
    from arro3.io import read_parquet

    with contextlib.ExitStack() as stack:
        source = str(path)
        if not in_place:  # Parquet is read from its end, so a pipe or a gzipped file is copied.
            copy = stack.enter_context(tempfile.NamedTemporaryFile())
            shutil.copyfileobj(stream, copy)
            copy.flush()
            source = copy.name
        with _refusing_damage(path):
            batches, numbers = iter(read_parquet(source, batch_size=32)), itertools.count(1)
        while True:
            with _refusing_damage(path):
                if (batch := next(batches, None)) is None:
                    return
                names, columns = batch.schema.names, list(map(_column_values, batch.columns))
            for row in zip(*columns, strict=True):
                yield f"row {next(numbers)}", _as_json(dict(zip(names, row, strict=True)))


def _column_values(column: "Array") -> list[object]:
    with contextlib.suppress(Exception):
        return list(column.to_pylist())
    # A value that Python cannot hold, such as a date after 9999, becomes NaN. No field takes NaN,
    # so a column that matters is named in the warning about fields that are not replayed.
    values: list[object] = [float("nan")] * len(column)
    for place in range(len(column)):
        with contextlib.suppress(Exception):
            values[place] = column[place].as_py()
    return values


def _as_json(value: object) -> object:
    match value:
        case str() | int() | float() | None:
            return value
        case dict():  # A struct has every field that any row has, and null for those it lacks.
            return {str(key): _as_json(item) for key, item in value.items() if item is not None}
        case list():  # A map comes as a list of pairs.
            is_map = value and isinstance(value[0], tuple)
            return _as_json(dict(value)) if is_map else list(map(_as_json, value))
        case bytes():
            return value.decode(errors="surrogateescape")
        case decimal.Decimal():
            return float(value)
        case datetime.date() | datetime.time():
            return value.isoformat()
    return str(value)


@contextlib.contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    """arro3 panics on a damaged file. A panic is no Exception, and Rust prints it to stderr."""
    with open(os.dup(2), "wb") as stderr, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            raise UsageError(f"{path} is not a whole Parquet file. Copy it again.") from error
        finally:
            os.dup2(stderr.fileno(), 2)
