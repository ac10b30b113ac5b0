"""The child's end of the pipe that the launcher gives a server as its stdin."""

import json
import os
import signal
import sys
import threading
from collections.abc import Callable


def attach_to_launcher(kill: Callable[[int, int], None]) -> None:
    """Add the flags that hold a secret to `sys.argv`, and die when the launcher does.

    `kill` is `os.kill`, or `os.killpg` to end this process's children too.
    """

    def watch() -> None:
        os.read(0, 1)  # The launcher writes no more, so this returns only when the pipe closes.
        kill(os.getpid(), signal.SIGKILL)

    sys.argv += json.loads(sys.stdin.readline())
    threading.Thread(target=watch, daemon=True).start()
