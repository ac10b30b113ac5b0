"""The key that opens `/metrics` and nothing else, in a file that Prometheus reads too."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..config.keys import checked_key
from ..config.layers import METRICS_KEY_VARIABLE
from ..errors import UsageError
from ..utils.files import read_text
from .file import read_key

_MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class MetricsKeyFile:
    path: Path

    @classmethod
    def named_in(cls, environ: Mapping[str, str]) -> "MetricsKeyFile | None":
        name = environ.get(METRICS_KEY_VARIABLE, "").strip()
        return cls(Path(name).expanduser()) if name else None

    def read(self) -> str:
        key = checked_key(read_text(self.path, "metrics key file", _MAX_BYTES), str(self.path))
        if not (key.isascii() and key.isprintable()):
            raise UsageError(f"{self.path}: the metrics key is one line of ASCII. Keep only that.")
        read_key(key, str(self.path))  # This refuses a malformed hash.
        return key

    def create(self) -> None:
        """Write a random key, unless there is a file. The file's group may read it."""
        if os.path.lexists(self.path):
            return
        try:
            with tempfile.NamedTemporaryFile("w", dir=self.path.parent) as draft:
                print(secrets.token_urlsafe(32), file=draft, flush=True)
                os.fchmod(draft.fileno(), 0o640)
                # Unlike a rename, a link keeps the key of a gateway that started beside this one.
                with contextlib.suppress(FileExistsError):
                    os.link(draft.name, self.path)
        except OSError as error:
            raise UsageError(
                f"Cannot make the metrics key file {self.path}: {error.strerror}. "
                f"Put a key there, or name another file in {METRICS_KEY_VARIABLE}."
            ) from error
