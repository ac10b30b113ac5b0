"""The peak memory of drawing a sample from a large workload, in each format."""

import argparse
import itertools
import json
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from app.recording.format import Transcript, encode, new_file_name

BOUND_MB = 250
SAMPLE = 256

# The child gives its own VmHWM, since its ru_maxrss starts at the parent's.
_CHILD = f"""
import pathlib, sys, app.workloads
print(app.workloads.sample_workload(sys.argv[1], {SAMPLE}).total)
print(pathlib.Path("/proc/self/status").read_text())
"""


def _texts() -> Iterator[str]:
    """Each is 4,000 characters and differs from the others, so Parquet cannot store it once."""
    chance = random.Random(0)
    return (chance.randbytes(1600).hex(" ", 2) + "." for _ in itertools.count())


def _request(text: str) -> dict[str, Any]:
    return {"model": "m", "messages": [{"role": "user", "content": text}], "temperature": 0.7}


def _fill(path: Path, size: int, row: Callable[[str], str], start: str = "", end: str = "") -> int:
    with path.open("w") as file:
        written, rows = file.write(start), 0
        for text in _texts():
            if written >= size:
                break
            written, rows = written + file.write(row(text)), rows + 1
        file.write(end)
    return rows


def _json_list(path: Path, size: int) -> int:
    """All on one line."""
    last = json.dumps(_request("Last."))
    return 1 + _fill(path, size, lambda text: f"{json.dumps(_request(text))},", "[", f"{last}]")


def _parquet(path: Path, size: int) -> int:
    """One row group, which is the worst case for a reader."""
    import pyarrow.parquet  # type: ignore[import-untyped]

    rows, texts = size // 4000, _texts()
    sizes = (min(1000, rows - start) for start in range(0, rows, 1000))
    chunks = [pyarrow.array(list(itertools.islice(texts, count))) for count in sizes]
    table = pyarrow.table({"prompt": pyarrow.chunked_array(chunks)})
    pyarrow.parquet.write_table(table, path, row_group_size=rows, compression="none")
    return rows


def _recording(path: Path, size: int) -> int:
    def line(text: str) -> str:
        transcript = Transcript(json.dumps(_request(text)).encode(), 1767225600)
        transcript.add_answer("1", list(range(10_000, 11_000))).token_ids += range(10_000, 10_200)
        return encode(transcript, {"route": "/v1/chat/completions", "status": 200}).decode()

    path.mkdir()
    return sum(_fill(path / new_file_name(), size // 8, line) for _ in range(8))


# Each writes about that many bytes, and gives the number of requests.
WRITERS: dict[str, Callable[[Path, int], int]] = {
    "jsonl": lambda path, size: _fill(path, size, lambda text: f"{json.dumps(_request(text))}\n"),
    "json": _json_list,
    "csv": lambda path, size: _fill(path, size, '"{}",0.7\n'.format, "prompt,temperature\n"),
    "parquet": _parquet,
    "txt": lambda path, size: _fill(path, size, "{}\n".format),
    "recording": _recording,
}


def peak_mb(kind: str, megabytes: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"workload.{kind}")
        written = WRITERS[kind](path, megabytes * 10**6)
        output = subprocess.check_output([sys.executable, "-c", _CHILD, path], text=True)
    if (read := int(output.split()[0])) != written:
        raise SystemExit(f"{kind}: {written} requests were written, and {read} were read.")
    return int(re.findall(r"VmHWM:\s*(\d+) kB", output)[0]) * 1024 / 10**6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--formats", choices=WRITERS, nargs="+", default=list(WRITERS))
    args = parser.parse_args()
    peaks = []
    for megabytes, kind in itertools.product(args.megabytes, args.formats):
        peaks.append(peak_mb(kind, megabytes))
        print(f"{kind:10}{megabytes:6} MB file {peaks[-1]:6.0f} MB at the peak", flush=True)
    return int(max(peaks) >= BOUND_MB)


if __name__ == "__main__":
    sys.exit(main())
