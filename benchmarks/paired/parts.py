"""The parts of `make benchmark` that take turns. Each adds to the pairs that its folder has."""

import argparse
import dataclasses
import json
import math
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from benchmarks.paired import predictions
from benchmarks.paired.ratios import MIX, ratios, report
from benchmarks.paired.run import BASELINES, PairedSpeeds, run_against
from benchmarks.paired.workloads import CHAT, EDITS, PAIRED_WORKLOADS
from testkit.servers import describe_hardware, has_avx512

# The minimum ratio to the best baseline, by workload.
_TARGETS = {**dict.fromkeys(PAIRED_WORKLOADS, 1.0), MIX: 1.35, "chat-16": 0.97, "chat-64": 0.97}
_TARGETS |= {EDITS: 1.4, CHAT: 1.45, "sampled": 1.35, "structured": 1.4, "full-24": 0.9}


def rivals(args: argparse.Namespace, folder: Path) -> bool:
    works = [PAIRED_WORKLOADS[name] for name in args.work or (EDITS, CHAT)]
    pairs = (
        pair
        for rival in args.rival or BASELINES
        for pair in run_against(rival, works, args, folder)
    )
    return _keep(pairs, folder / f"rivals{'-plain' * args.plain_passes}.jsonl", _TARGETS)


def prediction(args: argparse.Namespace, folder: Path) -> bool:
    targets = dict.fromkeys((predictions.UNRELATED, predictions.SHUFFLED), 0.97)
    targets[predictions.NEARLY_RIGHT] = 4 if has_avx512() else 2.5
    pairs = predictions.measure(args.waves, args.data, folder)
    return _keep(pairs, folder / "prediction.jsonl", targets)


def _keep(new: Iterable[PairedSpeeds], record: Path, targets: Mapping[str, float]) -> bool:
    record.touch()
    try:
        for pair in new:
            with record.open("a") as file:
                for stream in (file, sys.stderr):
                    print(json.dumps(dataclasses.asdict(pair)), file=stream, flush=True)
    finally:
        pairs = [PairedSpeeds(**json.loads(line)) for line in record.read_text().splitlines()]
        print(f"{describe_hardware()}\n\n{report(pairs)}\n")
    missed = [
        f"{work} ({targets[work]})"
        for work, by_baseline in ratios(pairs).items()
        if min(by_baseline.values()).value < targets.get(work, -math.inf)
    ]
    if missed:
        print(f"Targets missed: {', '.join(missed)}.\n")
    return not missed
