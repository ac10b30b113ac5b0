"""Make a key, and add its hash to a key file."""

import codecs
import os
import secrets
from collections.abc import Sequence
from pathlib import Path

from ..errors import DraftgateError
from .file import HASH_PREFIX, digest_of, parse_key_file, read_key_text, read_terms

_UTF_16 = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


def new_key(name: str, words: Sequence[str], path: Path | None) -> tuple[str, str]:
    """The key and its line. With 192 random bits in the key, a plain hash is safe to store."""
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
    _append(path, added)
    return key, line


def _append(path: Path, text: str) -> None:
    """In place, so that the file keeps its owner, its rights and any mount of it."""
    try:
        with path.open("a+b") as file:
            file.seek(0)
            file.write(text.encode(_UTF_16.get(file.read(2), "utf-8")))
    except OSError as error:
        raise DraftgateError(
            f"Cannot write {path}: {error.strerror}. Check the folder, its rights and free space."
        ) from error
