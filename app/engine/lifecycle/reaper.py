"""A small process that ends the engine's processes when the gateway ends, however it ends.

The gateway holds the other end of the reaper's standard input. The reaper is run as a script, and
imports only the standard library.
"""

import contextlib
import os
import re
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

# Every process that the gateway starts inherits this variable, which names the gateway's folder.
MARKER = "_DRAFTGATE_FOLDER"
SHARED_MEMORY = Path("/dev/shm")
# What Python, vLLM and NCCL create. A segment by any other name may be another program's.
_OUR_SEGMENTS = re.compile(rb" (/dev/shm/(?:psm_|sem\.mp-|vllm_|nccl-|\S*-cpushm)\S*)$", re.M)


def marked_processes(folder: Path) -> Iterator[int]:
    marker = os.fsencode(f"{MARKER}={folder}")
    for environ in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if marker in environ.read_bytes().split(b"\0"):
                yield int(environ.parent.name)


def reap(folder: Path) -> None:
    pids = {int(path.stem) for path in folder.glob("*.pid")}
    segments: set[Path] = set()
    deadline = time.monotonic() + 30  # A process that is stuck in a driver cannot be killed.
    while (living := list(marked_processes(folder))) and time.monotonic() < deadline:
        pids.update(living)
        for pid in living:
            with contextlib.suppress(OSError):
                names = _OUR_SEGMENTS.findall(Path(f"/proc/{pid}/maps").read_bytes())
                segments.update(Path(os.fsdecode(name)) for name in names)
        for pid in living:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)
    # Intel's and LLVM's OpenMP keep a segment for each process.
    segments.update(SHARED_MEMORY / f"__KMP_REGISTERED_LIB_{pid}_{os.getuid()}" for pid in pids)
    for segment in segments:
        with contextlib.suppress(OSError):
            segment.unlink()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A supervisor may signal every process at once.
    sys.stdin.read()
    reap(Path(sys.argv[1]))
