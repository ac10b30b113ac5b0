"""`draftgate serve` as `tune` and `verify` start it: it dies with them, however they end."""

import json
import os
import signal
import sys
import threading

from .main import entry_point


def _die_with_parent() -> None:
    os.read(0, 1)  # The parent holds the other end, and writes no more.
    os.kill(os.getpid(), signal.SIGKILL)  # `engine.lifecycle.reaper` then ends the engine.


if __name__ == "__main__":
    sys.argv += json.loads(sys.stdin.readline())  # The flags that hold a secret.
    threading.Thread(target=_die_with_parent, daemon=True).start()
    entry_point()
