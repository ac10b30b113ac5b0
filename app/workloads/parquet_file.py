"""Parquet, as the values that JSON would give."""

import contextlib
import datetime
import decimal
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ..errors import UsageError
from .records import Records

_ROWS_AT_ONCE = 32
# No field takes NaN, so a column that matters is named in the warning about unsent fields.
_UNREADABLE = float("nan")


def parquet_records(stream: IO[bytes], path: Path, *, in_place: bool) -> Records:
    """The format is read from its end, so a pipe or a gzipped file is copied first."""
    with contextlib.ExitStack() as stack:
        source = str(path)
        if not in_place:
            copy = stack.enter_context(tempfile.NamedTemporaryFile())
            shutil.copyfileobj(stream, copy)
            copy.flush()
            source = copy.name
        for number, row in enumerate(_rows(source, path), 1):
            yield f"row {number}", row


def _rows(source: str, path: Path) -> Iterator[dict[str, Any]]:
    from arro3.io import read_parquet

    with _refusing_damage(path):
        batches = iter(read_parquet(source, batch_size=_ROWS_AT_ONCE))
    while True:
        with _refusing_damage(path):
            if (batch := next(batches, None)) is None:
                return
            names, columns = batch.schema.names, [_values(column) for column in batch.columns]
        yield from (
            _plain(dict(zip(names, row, strict=True))) for row in zip(*columns, strict=True)
        )


def _values(column: Any) -> list[Any]:
    """A value that Python cannot hold, such as a date after 9999, must not cost the others."""
    with contextlib.suppress(Exception):
        return list(column.to_pylist())
    values: list[Any] = [_UNREADABLE] * len(column)
    for place in range(len(column)):
        with contextlib.suppress(Exception):
            values[place] = column[place].as_py()
    return values


def _plain(value: Any) -> Any:
    match value:
        case str() | int() | float() | None:
            return value
        case dict():  # A struct has every field that any row has, and null for those it lacks.
            return {str(key): _plain(item) for key, item in value.items() if item is not None}
        case [tuple(), *_]:  # A map.
            return _plain(dict(value))
        case list():
            return [_plain(item) for item in value]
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
