"""`make benchmark`: the gateway beside `vllm serve`. docs/performance.md has the method."""

import argparse
import dataclasses
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from app.errors import DraftgateError
from benchmarks import measure
from benchmarks.report import COMPARISONS, report
from benchmarks.sides import hardware


def main() -> int:
    parser = argparse.ArgumentParser(prog="make benchmark ARGS=", description=__doc__)
    add = parser.add_argument
    add("--only", choices=("pair", "front-end"), help="one of the two parts")
    add("--rounds", type=int, choices=range(1, 100), default=3, metavar="N", help="starts of each")
    add("--requests", type=int, choices=range(1, 9), default=2, metavar="N", help="per workload")
    add("--max-tokens", type=int, choices=range(4, 4096), default=64, metavar="N")
    args = parser.parse_args()

    folder = Path("build", time.strftime("benchmark-%Y%m%d-%H%M%S"))
    folder.mkdir(parents=True)
    print(f"Each run, and the servers' logs, go to {folder}.", file=sys.stderr)
    rows = []
    try:
        with (folder / "runs.jsonl").open("w") as record:
            for row in _rows(args, folder):
                rows.append(row)
                print(json.dumps(dataclasses.asdict(row)), file=record, flush=True)
                progress = f"round {row.round + 1} of {args.rounds}, {row.side}, {row.load}"
                print(f"{progress}: {row.tokens_per_second:.2f} tokens/s", file=sys.stderr)
    except DraftgateError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    finally:
        print(f"{hardware()}, K={measure.pair_setup().tokens}\n\n{report(rows)}")
    return int(any(comparison.missed(rows) for comparison in COMPARISONS))


def _rows(args: argparse.Namespace, folder: Path) -> Iterator[measure.Row]:
    if args.only != "pair":
        yield from measure.front_end(folder, args.rounds)
    if args.only != "front-end":
        yield from measure.pair(folder, args.rounds, args.requests, args.max_tokens)


if __name__ == "__main__":
    sys.exit(main())
