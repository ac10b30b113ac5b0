"""Add keys to a key file, and take them out.

Both write in place, so that the file keeps its owner, permissions, mounts and encoding. A running
gateway loads a file only once it has stopped changing.
"""

import contextlib
import fcntl
import json
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, Literal

from ..errors import DraftgateError, UsageError
from ..utils.text import printable, suggest
from .file import HASH_PREFIX, Key, digest_of, parse_key_file, read_key_text, read_terms


def new_key(name: str, words: Sequence[str], path: Path | None) -> tuple[str, str]:
    """Make a key and its line, and add the line to `path`. 192 random bits need no slow hash."""
    key = f"sk-{secrets.token_hex(24)}"
    hashed = f"{HASH_PREFIX}{digest_of(key).hex()}"
    terms = read_terms([f"name={name}", *words], "The new line")
    if path is None:
        return key, f"{hashed} {terms}"
    text = read_key_text(path) if os.path.exists(path) else ""
    others = parse_key_file(path, text, may_be_empty=True).keys.values()
    if not words:  # A successor keeps the limits of the key that it replaces.
        terms = next((other.terms for other in others if other.name == terms.name), terms)
    line = f"{hashed} {terms}"
    added = "\n" * (text[-1:] not in ("", "\n")) + f"{line}\n"
    parse_key_file(path, text + added)
    with _editing(path, "a+b") as (file, encoding):
        file.write(added.encode(encoding))
    return key, line


def revoke(path: Path, name: str, line: int | None) -> tuple[list[Key], int]:
    """Remove the keys of this name, or the one on `line`. Returns those, and how many are left."""
    read_key_text(path)  # This refuses a file that is missing, or is not text.
    with _editing(path, "r+b") as (file, encoding):
        lines = read_key_text(path).split("\n")
        keys = parse_key_file(path, "\n".join(lines), may_be_empty=True).keys.values()
        revoked = _chosen(list(keys), name, line, path)
        gone = {key.digest for key in revoked}
        file.seek(0)
        saved = re.split(r"(?<=\n)|(?<=\r)(?!\n)", file.read().decode(encoding))
        # A key with no words may stand on several lines, so each line is read for itself.
        kept = [
            as_saved
            for as_saved, text in zip(saved, lines, strict=True)
            if gone.isdisjoint(parse_key_file(path, text, may_be_empty=True).keys)
        ]
        mark = "\ufeff" * (saved[0].startswith("\ufeff") and kept[:1] != saved[:1])
        text, size = (mark + "".join(kept)).encode(encoding), file.tell()
        file.seek(0)
        # Blank lines cover the rest at first, since a piece of an old line could pass for a key.
        file.write(text + ("\n" * size).encode(encoding)[: size - len(text)])
        file.truncate(len(text))
    return revoked, len(keys) - len(revoked)


def _chosen(keys: Sequence[Key], name: str, line: int | None, path: Path) -> list[Key]:
    """No message quotes `name` unless the file has it, since it may be a key given by mistake."""
    if not (named := [key for key in keys if key.name == name]):
        listing = f"`draftgate keys check {path}` lists the names."
        hint = suggest(name[:64], {key.name for key in keys}, listing)
        raise UsageError(printable(f"{path} has no key of that name. {hint}"))
    if chosen := [key for key in named if line in (None, key.line)]:
        return chosen
    numbers = ", ".join(str(key.line) for key in named)
    raise UsageError(
        printable(f"{path} has no key of {name} on line {line}. Give one of {numbers}.")
    )


@contextlib.contextmanager
def _editing(path: Path, mode: Literal["a+b", "r+b"]) -> Iterator[tuple[BinaryIO, str]]:
    """Gives the file with its encoding, in which a byte-order mark is just a character."""
    try:
        with path.open(mode) as file:
            with contextlib.suppress(OSError):  # Some network file systems have no such lock.
                fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            encoding = json.detect_encoding(start := file.read(4)).removesuffix("-sig")
            if encoding in ("utf-16", "utf-32"):
                encoding += "-le" if start[0] == 0xFF else "-be"
            yield file, encoding
    except OSError as error:
        raise DraftgateError(
            f"Cannot write {path}: {error.strerror}. Check its permissions and the free space."
        ) from error
