"""The parts of `make benchmark` that are about `auto`. Each prints its tables."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from benchmarks.adaptive import sweeps
from benchmarks.adaptive.contest import RIVALS, TABLE, Contest, Estimate, Result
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
    results: list[Result] = []
    try:
        for rival in args.rival or RIVALS:
            _keep(contest.meet(rival), results, folder)
        if not args.rival:
            print(f"vLLM's table, with hindsight: {(rows := hindsight(results))}")
            if any(tokens for *_, tokens in rows):
                _keep(contest.meet(TABLE, rows), results, folder)
    finally:
        text, met = report(results, [])
        print(f"{hardware()}\n\n{text}\n")
    return met


def estimate(args: argparse.Namespace, folder: Path) -> bool:
    estimates: list[Estimate] = []
    _keep(Contest(folder, args.data, args.max_tokens, args.waves).estimates(), estimates, folder)
    text, met = report([], estimates)
    print(f"{hardware()}\n\n{text}\n")
    return met


def _keep(rows: Iterable[Row], kept: list[Row], folder: Path) -> None:
    for row in rows:
        kept.append(row)
        with (folder / "auto.jsonl").open("a") as record:
            for stream in (record, sys.stderr):
                print(json.dumps(dataclasses.asdict(row)), file=stream, flush=True)
