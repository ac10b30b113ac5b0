"""The parts of `make benchmark` that are about K alone. Each prints its table."""

import argparse
import sys
from pathlib import Path

from benchmarks.adaptive import contexts, sweeps
from benchmarks.adaptive.estimate import estimates, report
from testkit.servers import describe_hardware


def simulated(args: argparse.Namespace, folder: Path) -> bool:
    path = args.sweeps or args.data / "mi300x_sweeps.csv"
    if not (args.sweeps or args.only or path.exists()):
        print(f"The simulation is left out, because {path} is not here.", file=sys.stderr)
        return True
    text, met = sweeps.report(list(sweeps.replay_all(sweeps.read_sweeps(path), args.rounds)))
    print(f"Simulated, from {path.name}\n\n{text}\n")
    return met


def long_contexts(args: argparse.Namespace, folder: Path) -> bool:
    text, met = contexts.report(10 * args.rounds)
    print(f"Simulated: speed ÷ that of the best K, over {contexts.STEPS} steps\n\n{text}\n")
    return met


def estimate(args: argparse.Namespace, folder: Path) -> bool:
    text, met = report(list(estimates(folder, args.max_tokens, args.waves)))
    print(f"{describe_hardware()}\n\n{text}\n")
    return met
