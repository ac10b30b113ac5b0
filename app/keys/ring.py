"""The keys that are valid now."""

import logging
from collections.abc import Iterable

from ..errors import UsageError
from ..utils.text import printable
from .file import Key, KeyFile, digest_of, read_key

logger = logging.getLogger(__name__)

_FIXED = "A key from a flag, a variable or the deployment file"
_ADMIN_KEY_REUSED = "The admin key is also an API key, so clients could set K. Use another."


class KeyRing:
    def __init__(
        self, fixed: Iterable[str], admin_key: str | None = None, has_priorities: bool = True
    ) -> None:
        """`fixed` are the keys from flags and variables, which last until a restart."""
        self._fixed = {key.digest: key for key in (read_key(text, _FIXED) for text in fixed)}
        self._admin_digest = None if admin_key is None else read_key(admin_key, _FIXED).digest
        self._has_priorities = has_priorities
        # These two are replaced whole and never changed, so that another thread may load a file.
        self.keys = self._fixed
        self.names = {key.name for key in self.keys.values()}
        if self._admin_digest in self._fixed:
            raise UsageError(_ADMIN_KEY_REUSED)

    def find(self, offered: bytes) -> Key | None:
        """The time of a lookup depends only on a digest, which tells nothing of a key."""
        return self.keys.get(digest_of(offered)) if offered else None

    def load(self, file: KeyFile) -> None:
        """Put the file's keys in the place of those of an earlier file. That may leave none."""
        if key := file.keys.get(self._admin_digest or b""):
            raise UsageError(f"{file.path}, line {key.line}: {_ADMIN_KEY_REUSED}")
        for warning in (*file.warnings, *self._doubts(file)):
            logger.warning("%s", printable(warning))
        self.keys = {**self._fixed, **file.keys}
        self.names = {key.name for key in self.keys.values()}

    def _doubts(self, file: KeyFile) -> Iterable[str]:
        for digest in self._fixed.keys() & file.keys.keys():
            yield (
                f"{file.path}, line {file.keys[digest].line}: a flag or a variable also gives this "
                "key, so deleting the line would not revoke it. Keep it only in the file."
            )
        ranked = next((key for key in file.keys.values() if key.terms.priority is not None), None)
        if ranked and not self._has_priorities:
            yield (
                f"{file.path}, line {ranked.line}: a priority has no effect, because requests are "
                "served in order of arrival. Pass --scheduling-policy priority."
            )
