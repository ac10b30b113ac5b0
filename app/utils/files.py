"""Read a text file as editors and spreadsheets save it, and write one atomically."""

import codecs
import re
from pathlib import Path

from ..errors import DraftgateError, UsageError

# A file that was joined from several has a byte-order mark at the start of each part.
_BOMS = re.compile(r"(?<![^\r\n])\ufeff+")


def read_text(path: Path, what: str, max_bytes: int | None = None) -> str:
    """UTF-8, or UTF-16 with a byte-order mark. `what` names the file in errors.

    The text has no such marks, and its lines end in LF.
    """
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes and max_bytes + 1)
    except OSError as error:
        raise UsageError(
            f"Cannot read the {what} {path}: {error.strerror}. Check the path."
        ) from error
    if max_bytes and len(data) > max_bytes:
        raise UsageError(f"The {what} {path} is over {max_bytes >> 20} MiB. Check the path.")
    encoding = "UTF-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "UTF-8"
    hint = f"this is not {encoding} text. Save the {what} as UTF-8."
    try:
        text = _BOMS.sub("", data.decode(encoding))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: {hint}") from error
    if "\0" in text[:2]:  # UTF-32, or UTF-16 with no mark: both decode, with NULs between letters.
        raise UsageError(f"{path}, line 1: {hint}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_text(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(text.encode(errors="backslashreplace"))
        partial.replace(path)
    except OSError as error:
        raise DraftgateError(
            f"Cannot write {path}: {error.strerror}. Check the folder's rights and free space."
        ) from error
