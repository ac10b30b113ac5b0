"""The parts of `make benchmark` that are about `auto`. Each prints its tables."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from benchmarks.adaptive import sweeps
from benchmarks.adaptive.contest import LEVELS, RIVALS, TABLE, Contest, Estimate, Result
from benchmarks.adaptive.report import hindsight, report
from benchmarks.sides import hardware

Row = TypeVar("Row", Result, Estimate)


def simulated(args: argparse.Namespace, folder: Path) -> bool:
    path = args.sweeps or args.data / "mi300x_sweeps.csv"
    if not (args.sweeps or args.only or path.exists()):
        print(f"The simulation is left out, because {path} is not here.", file=sys.stderr)
        return True
    text, met = sweeps.report(list(sweeps.replay_all(sweeps.read_sweeps(path), args.rounds)))
    print(f"Simulated, from {path.name}\n\n{text}\n")
    return met


def auto(args: argparse.Namespace, folder: Path) -> bool:
    contest = Contest(folder, args.data, args.max_tokens, args.waves)
    if not (args.data / "workloads").exists():
        print(f"Only the built-in prompts are used: {args.data} has no others.", file=sys.stderr)
    record, levels = folder / "auto.jsonl", args.at_once or LEVELS
    results = read_results(record)
    try:
        for rival in args.rival or (*RIVALS, TABLE):
            if rival != TABLE:
                _keep(contest.meet(rival, levels), results, record)
            elif args.rival or not args.at_once:
                print(f"vLLM's table, with hindsight: {(rows := hindsight(results))}")
                if any(tokens for *_, tokens in rows):
                    _keep(contest.meet(TABLE, levels, rows), results, record)
    finally:
        text, met = report(results, [])
        print(f"{hardware()}\n\n{text}\n")
    return met


def estimate(args: argparse.Namespace, folder: Path) -> bool:
    estimates: list[Estimate] = []
    contest = Contest(folder, args.data, args.max_tokens, args.waves)
    _keep(contest.estimates(), estimates, folder / "estimate.jsonl")
    text, met = report([], estimates)
    print(f"{hardware()}\n\n{text}\n")
    return met


def read_results(record: Path) -> list[Result]:
    """Those of earlier runs in the same folder."""
    lines = record.read_text().splitlines() if record.exists() else []
    return [Result(**json.loads(line)) for line in lines]


def _keep(rows: Iterable[Row], kept: list[Row], path: Path) -> None:
    for row in rows:
        kept.append(row)
        with path.open("a") as record:
            for stream in (record, sys.stderr):
                print(json.dumps(dataclasses.asdict(row)), file=stream, flush=True)
