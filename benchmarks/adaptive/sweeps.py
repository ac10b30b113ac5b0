"""Replay sweeps of K from a cold start, through the real policy and through a simple one."""

import csv
import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from statistics import mean

from app.errors import UsageError
from app.speculation.policy import k_values_up_to
from app.utils.files import read_text
from benchmarks.adaptive.moving_average import MovingAveragePolicy
from testkit.simulator import EngineSimulator, World

STEPS = 2000
# The sweeps do not give their concurrency. A single request gives the least evidence of acceptance.
BATCHES = (1, 32, 256)
MEAN_TARGET, WORST_TARGET, MICROSECONDS_TARGET = 0.97, 0.90, 50
_NAME = ("target_model", "method", "drafter_checkpoint", "dataset")


@dataclass
class PublishedSweep:
    """Step time and survival, by K. A step at K=0 costs 1."""

    name: str
    costs: dict[int, float] = field(default_factory=lambda: {0: 1.0})
    survival: dict[int, list[float]] = field(default_factory=lambda: {0: []})


@dataclass(frozen=True)
class SweepReplay:
    sweep: str
    batch: int
    share_of_best: float
    microseconds: float
    is_simple: bool


def read_sweeps(path: Path) -> list[PublishedSweep]:
    sweeps: dict[str, PublishedSweep] = {}
    rows = csv.reader(io.StringIO(read_text(path, "file of sweeps")))
    filled = (cells for cells in rows if any(map(str.strip, cells)))
    header = [name.strip().lower() for name in next(filled, [])]
    for cells in filled:
        row = dict(zip(header, map(str.strip, cells), strict=False))
        name = ", ".join(filter(None, (row.get(key) for key in _NAME)))
        sweep = sweeps.setdefault(name, PublishedSweep(name))
        try:
            k, length = int(row["num_speculative_tokens"]), float(row["mean_accepted_length"])
            shares = [float(share) for share in row["per_position_acceptance"].split(";")][:k]
            sweep.costs[k] = length / float(row["speedup"])
            if k < 1 or not 0 < sweep.costs[k] < math.inf:
                raise ValueError("K, the length and the speed-up must be above 0")
            # Both columns are rounded, and it is the length that the cost was worked out from.
            sweep.survival[k] = [share * (length - 1) / (sum(shares) or 1) for share in shares]
        except (KeyError, ValueError, ZeroDivisionError) as error:
            raise UsageError(
                f"{path}, line {rows.line_num}: this is not a row of a sweep ({error}). It needs "
                "num_speculative_tokens, speedup, mean_accepted_length and per_position_acceptance."
            ) from error
    if not sweeps:
        raise UsageError(f"{path} holds no sweep. Write a header, and a row for each K.")
    return list(sweeps.values())


def replay(sweep: PublishedSweep, batch: int, seed: int, simple: bool = False) -> SweepReplay:
    """The policy has only a GPU's K values, and is compared with the best K of the sweep."""
    k_values = [k for k in k_values_up_to(max(sweep.costs), graphs=True) if k in sweep.costs]
    world = World(lambda _, k: sweep.costs[k] / 100, sweep.survival.__getitem__, batch)
    world.drafts_late = True
    start = k_values[1]  # The smallest K above 0, which is seldom the best.
    controller = MovingAveragePolicy(k_values, start, world.drafts_late) if simple else None
    run = EngineSimulator(world, k_values, start, seed).run(STEPS, controller)
    best = max(map(world.throughput, sweep.costs))
    microseconds = 1e6 * run.policy_seconds / STEPS
    return SweepReplay(sweep.name, batch, run.throughput / best, microseconds, simple)


def replay_all(sweeps: Sequence[PublishedSweep], seeds: int) -> Iterator[SweepReplay]:
    for batch in BATCHES:
        for number, sweep in enumerate(sweeps):
            for seed in range(seeds):
                for simple in (False, True):
                    yield replay(sweep, batch, 1000 * number + seed, simple)


def report(replays: Sequence[SweepReplay]) -> tuple[str, bool]:
    """The table, and whether every target is met."""
    lines = [
        "| Simulated batch | policy | mean share of the best K | worst | on | µs a step |",
        "|---|---|---|---|---|---|",
    ]
    met = True
    for batch, simple in product(BATCHES, (False, True)):
        runs = [run for run in replays if (run.batch, run.is_simple) == (batch, simple)]
        average, time = mean(r.share_of_best for r in runs), mean(r.microseconds for r in runs)
        worst = min(runs, key=lambda run: run.share_of_best)
        shares = (f"{average:.3f}", f"{worst.share_of_best:.3f}")
        cells = (
            batch,
            "moving average" if simple else "auto",
            *shares,
            worst.sweep,
            f"{time:.0f}",
        )
        lines.append(f"| {' | '.join(map(str, cells))} |")
        if not simple:
            met &= average >= MEAN_TARGET and worst.share_of_best >= WORST_TARGET
            met &= time < MICROSECONDS_TARGET
    targets = f"{MEAN_TARGET} on average, {WORST_TARGET} at worst, under {MICROSECONDS_TARGET} µs"
    return "\n".join([*lines, "", f"Targets ({targets}): {'met' if met else 'missed'}."]), met
