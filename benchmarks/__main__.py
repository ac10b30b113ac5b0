"""`make benchmark`: the gateway beside `vllm serve`. benchmarks/README.md has the method."""

import argparse
import dataclasses
import json
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from app.errors import INTERRUPTED, DraftgateError
from benchmarks import train, tune, verify
from benchmarks.adaptive import long_engine, parts
from benchmarks.host import mock, scheduler
from benchmarks.learning import cost, gain
from benchmarks.lookup import hints
from benchmarks.lookup import parts as lookup
from benchmarks.paired import parts as paired
from benchmarks.paired import vocabulary
from benchmarks.paired.run import BASELINES
from benchmarks.paired.workloads import PAIRED_WORKLOADS
from benchmarks.serving import measure, recording
from benchmarks.serving.report import COMPARISONS, report
from testkit.servers import describe_hardware


def front_end(args: argparse.Namespace, folder: Path) -> bool:
    return _compare(measure.front_end(folder, args.rounds), args.rounds, folder)


def pair(args: argparse.Namespace, folder: Path) -> bool:
    rows = measure.pair(folder, args.rounds, args.requests, args.max_tokens)
    return _compare(rows, args.rounds, folder)


# Each part returns whether its targets are met.
PARTS: dict[str, Callable[[argparse.Namespace, Path], bool]] = {
    "simulated": parts.simulated,
    "contexts": parts.long_contexts,
    "front-end": front_end,
    "record": recording.measure,
    "pair": pair,
    "auto": paired.rivals,
    "prediction": paired.prediction,
    "vocabulary": vocabulary.measure,
    "vocabulary-misses": vocabulary.misses,
    "replay": lookup.replay,
    "lookup-time": lookup.own_time,
    "hints-time": hints.measure,
    "host-time": scheduler.measure,
    "mock-h100": mock.measure,
    "estimate": parts.estimate,
    "tune": tune.measure,
    "verify": verify.measure,
    "train-head": train.head,
    "train-pair": train.pair,
    "learn-head": gain.head,
    "learn-cost": cost.measure,
    "long-engine": long_engine.measure,
    "learn-pair": gain.pair,
}


def main() -> int:
    args = _parser().parse_args()
    folder = args.folder or Path("build", time.strftime("benchmark-%Y%m%d-%H%M%S"))
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Each run, and the servers' logs, go to {folder}.", file=sys.stderr)
    try:
        met = [PARTS[name](args, folder) for name in args.only or PARTS]
    except DraftgateError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return INTERRUPTED
    return int(not all(met))


def _compare(measured: Iterable[measure.Row], rounds: int, folder: Path) -> bool:
    rows = []
    try:
        with (folder / "runs.jsonl").open("a") as record:
            for row in measured:
                rows.append(row)
                print(json.dumps(dataclasses.asdict(row)), file=record, flush=True)
                progress = f"round {row.round + 1} of {rounds}, {row.side}, {row.load}"
                print(f"{progress}: {row.tokens_per_second:.2f} tokens/s", file=sys.stderr)
    finally:
        print(f"{describe_hardware()}, K={measure.FIXED_TOKENS}\n\n{report(rows)}\n")
    return not any(comparison.missed(rows) for comparison in COMPARISONS)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="make benchmark ARGS=", description=__doc__)
    add = parser.add_argument
    add("--only", choices=PARTS, action="append", help="a part; it may be repeated")
    add("--rounds", type=int, choices=range(1, 100), default=3, metavar="N", help="starts or seeds")
    add("--requests", type=int, choices=range(1, 9), default=2, metavar="N", help="per workload")
    add("--max-tokens", type=int, choices=range(4, 4096), default=64, metavar="N")
    add(
        "--waves", type=int, choices=range(1, 100), default=1, metavar="N", help="N times the turns"
    )
    add("--minutes", type=int, choices=range(1, 1441), metavar="N", help="of each traffic to learn")
    add("--rival", choices=BASELINES, action="append", help="compare auto only with these")
    add("--work", choices=PAIRED_WORKLOADS, action="append", help="on these, not on edits and chat")
    add("--plain-passes", action="store_true", help="auto, without the CPU's 8-bit draft pass")
    add("--quick", action="store_true", help="auto takes no more turns to narrow an interval")
    add("--folder", type=Path, help="add to the results that are there")
    add("--data", type=Path, default=Path("../shared/data"), help="public prompts and sweeps")
    add("--sweeps", type=Path, metavar="CSV", help="other sweeps for the simulator")
    return parser


if __name__ == "__main__":
    sys.exit(main())
