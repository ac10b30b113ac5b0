"""Open a workload's file or folder, and choose the reader for its format."""

import codecs
import gzip
import io
import zlib
from pathlib import Path
from typing import cast

from ..errors import UsageError
from ..recording.format import FILES
from .json_file import is_json, json_records
from .parquet_file import parquet_records
from .records import BadFile, Records
from .table_file import is_table, table_records
from .text_file import Text, line_records


def read_records(path: Path) -> Records:
    if not path.is_dir():
        yield from _file_records(path)
        return
    files = sorted([*path.glob(FILES), *path.glob(f"{FILES}.gz")])
    if not files:
        raise UsageError(
            f"The folder {path} has no {FILES} that you can read. "
            "Name a file, or a folder of `draftgate serve --record` as the user who ran it."
        )
    for file in files:
        if file.exists():  # A running gateway deletes its oldest file.
            yield from ((f"{file.name}, {where}", record) for where, record in _file_records(file))


def _file_records(path: Path) -> Records:
    name = path.name.lower().removesuffix(".gz")
    try:
        with path.open("rb") as file:
            packed = file.peek().startswith(b"\x1f\x8b")
            stream = cast(io.BufferedReader, gzip.GzipFile(fileobj=file)) if packed else file
            start = stream.peek(4)
            if name.endswith(".parquet") or start.startswith(b"PAR1\x15"):
                yield from parquet_records(stream, path, in_place=path.is_file() and not packed)
            elif start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
                raise UsageError(
                    f"{path} is a spreadsheet or an archive. Save the prompts as UTF-8 CSV."
                )
            else:
                wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
                # Bytes that do not decode are kept, so that they cost only their own record.
                with io.TextIOWrapper(
                    stream, "utf-16" if wide else "utf-8", "surrogateescape"
                ) as t:
                    yield from _text_records(Text(t), name, recording=path.match(FILES))
    except BadFile as error:
        raise UsageError(f"{path}, {error}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not whole UTF-16 text. Save it as UTF-8.") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(f"{path} cannot be unpacked ({error}). Copy it again.") from error
    except OSError as error:
        raise UsageError(
            f"Cannot read the workload {path}: {error.strerror}. Check the path."
        ) from error


def _text_records(text: Text, name: str, *, recording: bool) -> Records:
    if "\0" in text.head[:2]:  # UTF-32, or UTF-16 with no mark: both decode, with NULs.
        raise BadFile("line 1", "this is not UTF-8 text. Save the workload as UTF-8.")
    if recording or is_json(text.head):
        return json_records(text, recording=recording)
    if name.endswith((".csv", ".tsv")) or is_table(text.head):
        return table_records(text)
    return line_records(text) if name.endswith(".txt") else json_records(text, recording=False)
