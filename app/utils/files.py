"""Read a text file as editors and spreadsheets save it, and write one atomically."""

import io
import json
from collections.abc import Iterator
from pathlib import Path

from ..errors import DraftgateError, UsageError

# A line that is longer than this many characters is decoded in several pieces.
PIECE = 1 << 20


def decode_lines(stream: io.BufferedReader) -> Iterator[str]:
    """Yield the lines of a UTF-8, UTF-16 or UTF-32 file, with LF at their ends.

    This is the only place where a file's bytes become text. A byte that is not UTF-8 becomes a
    lone surrogate, so that the caller can name its line and go on.
    """
    with io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), "surrogateescape") as text:
        starts_line = True
        while piece := text.readline(PIECE):
            # A file that was joined from several has a byte-order mark at the start of each part.
            yield piece.lstrip("\ufeff") if starts_line else piece
            starts_line = piece.endswith("\n")


def read_text(path: Path, what: str, max_bytes: int | None = None) -> str:
    """Return the whole text of a file. `what` names the file in errors."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes and max_bytes + 1)
    except OSError as error:
        raise UsageError(
            f"Cannot read the {what} {path}: {error.strerror}. Check the path."
        ) from error
    if max_bytes and len(data) > max_bytes:
        raise UsageError(f"The {what} {path} is over {max_bytes >> 20} MiB. Check the path.")
    lines = []
    try:
        for line in decode_lines(io.BufferedReader(io.BytesIO(data))):
            line.encode()  # This raises for a byte that was not UTF-8.
            lines.append(line)
    except (UnicodeEncodeError, UnicodeDecodeError) as error:
        number = "".join(lines).count("\n") + 1
        raise UsageError(
            f"{path}, line {number}: this is not {error.encoding.upper()} text. "
            f"Save the {what} as UTF-8."
        ) from error
    return "".join(lines)


def write_text(path: Path, text: str) -> None:
    """Replace the file in one step, so that no reader sees half of it."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(text.encode(errors="backslashreplace"))
        partial.replace(path)
    except OSError as error:
        raise DraftgateError(
            f"Cannot write {path}: {error.strerror}. Check the folder's permissions and free space."
        ) from error
