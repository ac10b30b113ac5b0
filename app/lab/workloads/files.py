"""Split a workload's file into records, each with its place."""

import contextlib
import csv
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import UsageError
from ...utils.files import decode_text, read_bytes
from .prompt import PROMPT_KEYS, SHAPES

Records = Iterator[tuple[str, Any]]
Rows = list[tuple[int, list[str]]]

_GAP = re.compile(r"[\s\ufeff]*")  # Files joined with no newline have a BOM within a line.
_COLUMNS = {*PROMPT_KEYS, "messages"}


def read_records(path: Path) -> Records:
    data, name = read_bytes(path, "workload"), path.name.lower()
    if data.startswith(b"\x1f\x8b"):
        data, name = _unpacked(data, path), name.removesuffix(".gz")
    if name.endswith(".parquet"):
        return _parquet(data, path)
    if data.startswith(b"PK\x03\x04"):
        raise UsageError(f"{path} is a spreadsheet or an archive. Save the prompts as UTF-8 CSV.")
    text = decode_text(data, path, "workload")
    if name.endswith(".txt"):
        # Not splitlines(), which also splits at characters that a prompt may hold.
        lines = (line.strip() for line in text.split("\n"))
        return ((f"line {number}", line) for number, line in enumerate(lines, 1) if line)
    return _table(text, path) if name.endswith((".csv", ".tsv")) else _json(text, path)


def _unpacked(data: bytes, path: Path) -> bytes:
    try:
        return gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"{path} cannot be unpacked ({error}). Copy it again.") from error


def _parquet(data: bytes, path: Path) -> Records:
    from arro3.io import read_parquet

    try:
        with _without_stderr():
            rows = read_parquet(io.BytesIO(data)).read_all().to_struct_array().to_pylist()
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # arro3 panics on a damaged file, and a panic is no Exception.
        raise UsageError(f"{path} is not a whole Parquet file. Copy it again.") from error
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    """Rust prints a panic straight to file descriptor 2, before Python can catch it."""
    with open(os.dup(2), "wb") as stderr, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)


def _json(text: str, path: Path) -> Records:
    """JSON Lines, or a list. Values are decoded one by one, so that each has its line."""
    decoder, line, counted, items = json.JSONDecoder(), 1, 0, 0

    def past_gap(place: int) -> int:
        gap = _GAP.match(text, place)
        return gap.end() if gap else place

    place, in_list = past_gap(0), False
    while place < len(text) or in_list:
        if text.startswith("]" if in_list else "[", place):
            place, in_list = past_gap(place + 1), not in_list
            continue
        line, counted = line + text.count("\n", counted, place), place
        items += in_list
        where = f"line {line}, item {items}" if in_list else f"line {line}"
        try:
            value, end = decoder.raw_decode(text, place)
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"{path}, {where}: this is not valid JSON ({getattr(error, 'msg', 'too large')}). "
                f"{SHAPES} Plain prompts, one to a line, go in a .txt file."
            ) from error
        yield where, value
        place = past_gap(end)
        place = past_gap(place + text.startswith(",", place))


def _table(text: str, path: Path) -> Records:
    """The separator is the one that gives the widest header, and then no row wider than that."""
    readings = [_read_table(text, separator) for separator in ",;\t|"]
    rows, fault = max(readings, key=lambda one: (len(one[0][0][1]) if one[0] else 0, not one[1]))
    if not rows:
        raise UsageError(f'{path}, line 1: no column is headed "prompt". Add a header row.')
    if fault:
        raise UsageError(
            f"{path}, {fault}. Put a prompt in double quotes, and double those inside it."
        )
    (_, header), *body = rows
    names = [name.strip().lower() for name in header]
    if twice := [name for name in names if name in _COLUMNS and names.count(name) > 1]:
        raise UsageError(f"{path}, line {rows[0][0]}: two columns are {twice[0]!r}. Rename one.")
    for number, cells in body:
        if cells != header:  # Files that were joined repeat the header.
            yield f"line {number}", dict(zip(names, cells, strict=False))


def _read_table(text: str, separator: str) -> tuple[Rows, str | None]:
    """The rows from the header on, up to the first fault."""
    lines = io.StringIO(text)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    rows: Rows = []
    number = 1
    previous_limit = csv.field_size_limit(len(text))  # It is global, and 128 KiB by default.
    try:
        for cells in reader:
            if rows and any(map(str.strip, cells[len(rows[0][1]) :])):
                return rows, f"line {number}: this row has more cells than the header"
            if any(cell.strip() if rows else cell.strip().lower() in _COLUMNS for cell in cells):
                rows.append((number, cells))
            number = reader.line_num + 1
    except csv.Error:
        return rows, f"line {number}: a quotation mark is out of place"
    finally:
        csv.field_size_limit(previous_limit)
    return rows, None
