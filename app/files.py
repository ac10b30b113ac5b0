"""Read a text file as people really save it."""

import json
from pathlib import Path

from app.errors import UsageError


def read_text(path: Path, what: str) -> str:
    """The text, whatever its byte-order mark and line ends. `what` names the file in errors."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise UsageError(
            f"Cannot read the {what} {path}: {error.strerror}. Check the path."
        ) from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{path}, line {line}: this is not UTF-8 text. Save the {what} as UTF-8."
        ) from error
    return text.replace("\r\n", "\n").replace("\r", "\n")
