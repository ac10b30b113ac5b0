"""Read a text file as people really save it, and write one whole or not at all."""

import json
from pathlib import Path

from ..errors import DraftgateError, UsageError


def read_text(path: Path, what: str, most_bytes: int | None = None) -> str:
    """The text, whatever its byte-order mark and line ends. `what` names the file in errors."""
    return decode_text(read_bytes(path, what, most_bytes), path, what)


def read_bytes(path: Path, what: str, most: int | None = None) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(most and most + 1)
    except OSError as error:
        raise UsageError(
            f"Cannot read the {what} {path}: {error.strerror}. Check the path."
        ) from error
    if most and len(data) > most:
        raise UsageError(f"The {what} {path} is over {most >> 20} MiB. Check the path.")
    return data


def decode_text(data: bytes, path: Path, what: str) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{path}, line {line}: this is not UTF-8 text. Save the {what} as UTF-8."
        ) from error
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
