"""Read a file of API keys, and the admin key. No error here shows a key."""

from collections.abc import Mapping
from pathlib import Path

from app.config.environment import ADMIN_KEY_VARIABLE
from app.errors import UsageError
from app.files import read_text


def read_admin_key(environ: Mapping[str, str]) -> str | None:
    key = environ.get(ADMIN_KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{ADMIN_KEY_VARIABLE} holds a character that a header cannot. Use ASCII.")
    return key or None


def read_keys(name: str | None) -> list[str]:
    if name is None:
        return []
    path = Path(name).expanduser()
    keys = []
    for number, line in enumerate(read_text(path, "key file").split("\n"), start=1):
        key = line.replace("\ufeff", "").strip()  # Files that were joined have a mark in each part.
        if not key or key.startswith("#"):
            continue
        if " " in key or not (key.isascii() and key.isprintable()):
            raise UsageError(
                f"{path}, line {number}: a key has no spaces and only ASCII characters. "
                "Write one key to a line, and each comment on a line of its own."
            )
        keys.append(key)
    if not keys:  # Else a secret that failed to mount would open every route.
        raise UsageError(f"The key file {path} holds no key. Write one key to a line.")
    return keys
