"""Replay published sweeps of K through the simulator, each from a cold start."""

import csv
import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean

from app.control import choices_up_to
from app.errors import UsageError
from app.utils.files import read_text
from testkit.simulator import Simulator, World

STEPS = 2000
# The sweeps state no concurrency. A single request gives the least evidence of acceptance.
BATCHES = (1, 32, 256)
MEAN_TARGET, WORST_TARGET, MICROSECONDS_TARGET = 0.97, 0.90, 50
_NAME = ("target_model", "method", "drafter_checkpoint", "dataset")


@dataclass
class Sweep:
    """By K. A step at K=0 costs 1."""

    name: str
    costs: dict[int, float] = field(default_factory=lambda: {0: 1.0})
    survival: dict[int, list[float]] = field(default_factory=lambda: {0: []})


@dataclass(frozen=True)
class Replay:
    sweep: str
    batch: int
    share_of_best: float
    microseconds: float


def read_sweeps(path: Path) -> list[Sweep]:
    sweeps: dict[str, Sweep] = {}
    rows = csv.reader(io.StringIO(read_text(path, "file of sweeps")))
    filled = (cells for cells in rows if any(map(str.strip, cells)))
    header = [name.strip().lower() for name in next(filled, [])]
    for cells in filled:
        row = dict(zip(header, map(str.strip, cells), strict=False))
        name = ", ".join(filter(None, (row.get(key) for key in _NAME)))
        sweep = sweeps.setdefault(name, Sweep(name))
        try:
            tokens, length = int(row["num_speculative_tokens"]), float(row["mean_accepted_length"])
            shares = [float(share) for share in row["per_position_acceptance"].split(";")][:tokens]
            sweep.costs[tokens] = length / float(row["speedup"])
            if tokens < 1 or not 0 < sweep.costs[tokens] < math.inf:
                raise ValueError("K, the length and the speed-up must be above 0")
            # Both columns are rounded, and it is the length that the cost was worked out from.
            sweep.survival[tokens] = [share * (length - 1) / (sum(shares) or 1) for share in shares]
        except (KeyError, ValueError, ZeroDivisionError) as error:
            raise UsageError(
                f"{path}, line {rows.line_num}: this is not a row of a sweep ({error}). It needs "
                "num_speculative_tokens, speedup, mean_accepted_length and per_position_acceptance."
            ) from error
    if not sweeps:
        raise UsageError(f"{path} holds no sweep. Write a header, and a row for each K.")
    return list(sweeps.values())


def replay(sweep: Sweep, batch: int, seed: int) -> Replay:
    """With those of a GPU's values of K that the sweep has, against the best of all its values."""
    choices = [k for k in choices_up_to(max(sweep.costs), graphs=True) if k in sweep.costs]
    world = World(lambda _, tokens: sweep.costs[tokens] / 100, sweep.survival.__getitem__, batch)
    world.drafts_late = True
    # It starts at the smallest K above 0, which is seldom the best.
    outcome = Simulator(world, choices, choices[1], seed).run(STEPS)
    best = max(map(world.rate, sweep.costs))
    return Replay(sweep.name, batch, outcome.rate / best, 1e6 * outcome.policy_seconds / STEPS)


def replay_all(sweeps: Sequence[Sweep], seeds: int) -> Iterator[Replay]:
    for batch in BATCHES:
        for number, sweep in enumerate(sweeps):
            for seed in range(seeds):
                yield replay(sweep, batch, 1000 * number + seed)


def report(replays: Sequence[Replay]) -> tuple[str, bool]:
    """The table, and whether every target is met."""
    lines = [
        "| Simulated batch | mean share of the best K | worst | on | policy, µs a step |",
        "|---|---|---|---|---|",
    ]
    met = True
    for batch in BATCHES:
        runs = [run for run in replays if run.batch == batch]
        average, time = mean(r.share_of_best for r in runs), mean(r.microseconds for r in runs)
        worst = min(runs, key=lambda run: run.share_of_best)
        cells = (batch, f"{average:.3f}", f"{worst.share_of_best:.3f}", worst.sweep, f"{time:.0f}")
        lines.append(f"| {' | '.join(map(str, cells))} |")
        met &= average >= MEAN_TARGET and worst.share_of_best >= WORST_TARGET
        met &= time < MICROSECONDS_TARGET
    targets = f"{MEAN_TARGET} on average, {WORST_TARGET} at worst, under {MICROSECONDS_TARGET} µs"
    return "\n".join([*lines, "", f"Targets ({targets}): {'met' if met else 'missed'}."]), met
