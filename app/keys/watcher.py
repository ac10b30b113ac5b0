"""Load the key file again when it changes."""

import logging
import os
import threading

from ..errors import UsageError
from ..utils.text import printable
from .file import KeyFile, parse_key_file, read_key_text
from .ring import KeyRing

logger = logging.getLogger(__name__)

# It polls, because inotify misses changes on network file systems and in some container mounts.
_POLL_SECONDS = 0.5


class KeyFileWatcher:
    def __init__(self, file: KeyFile, ring: KeyRing) -> None:
        """`ring` has loaded `file`."""
        self._path, self._ring = file.path, ring
        self._stopped = threading.Event()
        self._seen: object = None
        self._loaded: object = None
        self._text = file.text
        self._text_error: str | None = None
        self.error: str | None = None

    def start(self) -> None:
        """In a thread, so that a file system that hangs holds up no request."""
        if self._is_special():
            logger.info("The key file is not a plain file, so it is read only at the start.")
        else:
            threading.Thread(target=self._run, name="key file", daemon=True).start()

    def close(self) -> None:
        self._stopped.set()

    def poll(self) -> None:
        # A file is loaded once it has stayed the same for a poll, so not while it is written.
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
        """Of the file behind any links, since Kubernetes changes a secret by swapping one."""
        try:
            status = self._path.stat()
        except OSError as error:
            return error.errno
        return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _load(self, text: str) -> str | None:
        """The error, if the text is refused."""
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
