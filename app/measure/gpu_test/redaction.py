"""Keep keys and tokens out of a file that is meant to be posted."""

import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "[hidden]"

_SECRET_NAME = re.compile(r"(?:KEY|TOKEN|SECRET|PASSW(?:OR)?D|CREDENTIALS?)(?:_|$)", re.I)
_SECRET_SHAPE = re.compile(
    r"\bhf_[A-Za-z0-9]{20,}"  # The hub's token, which may come from a file that we never read.
    r"|\b[0-9a-f]{32}\b"  # The keys that the launcher makes.
    r"|(?<=Bearer )[\w.~+/=-]+"
    r"|(?<=://)[^/\s@]+(?=@)"  # A URL's user and password.
    r"|(?:(?<=sig=)|(?<=signature=)|(?<=credential=)|(?<=token=))[\w%.~+/-]{8,}",
    re.I,
)
# A shorter value is a switch such as 1 or off, and is in every other line.
_MIN_LENGTH = 4


class Redactor:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._secrets: set[str] = set()
        self.hide([value for name, value in environ.items() if _SECRET_NAME.search(name)])

    def hide(self, value: Any) -> None:
        """Treat every string in `value` as a secret from now on."""
        if isinstance(value, Mapping | list | tuple):
            for item in value.values() if isinstance(value, Mapping) else value:
                self.hide(item)
        elif isinstance(value, str) and len(value.strip()) >= _MIN_LENGTH:
            self._secrets.add(value.strip())

    def text(self, text: str) -> str:
        for secret in sorted(
            self._secrets, key=len, reverse=True
        ):  # One secret may contain another.
            text = text.replace(secret, HIDDEN)
        return _SECRET_SHAPE.sub(HIDDEN, text)

    def within(self, value: Any) -> Any:
        """Redact before `value` is serialised: JSON's escapes would disguise a secret."""
        if isinstance(value, Mapping):
            return {key: self.within(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.within(item) for item in value]
        return self.text(value) if isinstance(value, str) else value
