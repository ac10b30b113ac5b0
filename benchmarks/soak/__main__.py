"""`make soak`: overload, stops, generated requests, large bodies, an unread log and keys."""

import argparse
import dataclasses
import json
import sys
import time
from pathlib import Path

from app.errors import INTERRUPTED, DraftgateError
from benchmarks.soak.parts import PARTS
from benchmarks.soak.servers import SoakServers
from testkit.servers import describe_hardware


def main() -> int:
    parser = argparse.ArgumentParser(prog="make soak ARGS=", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument(
        "--percent",
        type=int,
        choices=range(1, 1001),
        default=100,
        metavar="N",
        help="of the usual number of requests and stops",
    )
    args = parser.parse_args()
    folder = Path("build", time.strftime("soak-%Y%m%d-%H%M%S")).absolute()
    print(f"The results, and the servers' logs, go to {folder}.", file=sys.stderr)
    servers, missed = SoakServers(folder), 0
    print(describe_hardware())
    try:
        with (folder / "results.jsonl").open("w") as record:
            for name in args.only:
                for result in PARTS[name](servers, args.percent / 100):
                    row = {"part": name, **dataclasses.asdict(result)}
                    print(json.dumps(row), file=record, flush=True)
                    print(f"{name}, {result.program}: {json.dumps(result.figures)}", flush=True)
                    for miss in result.misses:
                        print(f"  MISSED: {miss}", flush=True)
                    missed += len(result.misses)
    except DraftgateError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return INTERRUPTED
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
