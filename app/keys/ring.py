"""The keys that are valid now, and the thread that loads the key file again when it changes."""

import logging
import os
import threading
from collections.abc import Iterable

from ..errors import UsageError
from ..metrics.registry import Registry
from ..utils.text import printable
from .file import Key, KeyFile, digest_of, parse_key_file, read_key, read_key_text

logger = logging.getLogger(__name__)

# The file is polled, because inotify misses changes on network file systems and in some mounts.
_POLL_SECONDS = 0.5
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
        """Keys are compared by digest, so the time that this takes reveals nothing about them."""
        return self.keys.get(digest_of(offered)) if offered else None

    def load(self, file: KeyFile) -> None:
        """Replace the keys of the last file with this file's, even if it has none."""
        if key := file.keys.get(self._admin_digest or b""):
            raise UsageError(f"{file.path}, line {key.line}: {_ADMIN_KEY_REUSED}")
        for warning in (*file.warnings, *self._warnings(file)):
            logger.warning("%s", printable(warning))
        self.keys = {**self._fixed, **file.keys}
        self.names = {key.name for key in self.keys.values()}

    def _warnings(self, file: KeyFile) -> Iterable[str]:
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


class KeyFileWatcher:
    def __init__(self, file: KeyFile, ring: KeyRing, registry: Registry) -> None:
        """`ring` must have loaded `file` already."""
        self._path, self._ring = file.path, ring
        self._stopped = threading.Event()
        # The file's version at the last poll, and when it was last read.
        self._seen: object = None
        self._loaded: object = None
        # The text that was last read, and why it was refused, if it was.
        self._text = file.text
        self._text_error: str | None = None
        self.error: str | None = None
        text = "1 while the key file loads, and 0 while it is refused and older keys are in use."
        registry.gauge("key_file_ok", text).set_function(lambda: self.error is None)
        registry.gauge("keys", "Keys that are valid now.").set_function(lambda: len(ring.keys))

    def start(self) -> None:
        """Poll in a thread, so that a file system that hangs holds up no request."""
        if self._is_special():
            logger.info("The key file is not a plain file, so it is read only at the start.")
        else:
            threading.Thread(target=self._run, name="key file", daemon=True).start()

    def close(self) -> None:
        self._stopped.set()

    def poll(self) -> None:
        # Wait until the file is the same in two polls, so that a half-written one is not loaded.
        before, self._seen = self._seen, self._version()
        if self._seen != before or (self._seen == self._loaded and self.error is None):
            return
        try:
            if self._is_special():  # Opening a pipe could block.
                raise UsageError(f"The key file {self._path} is not a plain file. Put one there.")
            text = read_key_text(self._path)
        except UsageError as error:
            self._report(str(error))
            return
        if self._version() == self._seen:
            self._loaded = self._seen
            if text != self._text:
                self._text, self._text_error = text, self._load(text)
            self._report(self._text_error)

    def _run(self) -> None:
        while not self._stopped.wait(_POLL_SECONDS):
            try:
                self.poll()
            except Exception as error:  # Its message could quote the file.
                self._report(f"The key file could not be loaded: {type(error).__name__}.")

    def _is_special(self) -> bool:
        return os.path.exists(self._path) and not os.path.isfile(self._path)

    def _version(self) -> object:
        """This follows links, because Kubernetes changes a secret by swapping a link."""
        try:
            status = self._path.stat()
        except OSError as error:
            return error.errno
        return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _load(self, text: str) -> str | None:
        """Load the text into the ring, or return why it is refused."""
        try:
            # Deleting the last line must revoke its key, as deleting any other does.
            file = parse_key_file(self._path, text, may_be_empty=True)
            self._ring.load(file)
        except UsageError as error:
            return str(error)
        if file.keys:
            logger.info("Keys in %s: %d.", printable(str(self._path)), len(file.keys))
        else:
            logger.warning(
                "The key file %s holds no key, so all of its keys are revoked. Requests still "
                "need a key. Add one before the next start.",
                printable(str(self._path)),
            )
        return None

    def _report(self, error: str | None) -> None:
        if error is not None and error != self.error:
            logger.error("The last good keys stay in use. %s", printable(error))
        elif error is None and self.error is not None:
            logger.info("The key file is good again.")
        self.error = error
