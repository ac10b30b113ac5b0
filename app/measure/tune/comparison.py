"""Every setting's figures as if the machine had kept one speed, and how sure they are.

The settings of a round take turns on one engine, so they share the machine's speed. Least squares
splits the logarithm of each figure into the round's part and the setting's, which is 0 for K=0.
Where K=0 does the work of no drafter, that is all. Else the engine's K=0, or its only setting, is
set against no drafter on another start, and never on one from before or after an interruption.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..intervals import t_quantile
from .objective import ByLevel, Objective
from .results import BASELINE, Figures, Level, Results, Run, Stage, Start, Tokens

# A row for each load, and a column for each figure. Shares are plain, and the rest logarithms.
Table = NDArray[np.float64]

_FIGURES = list(Figures.model_fields)
_IS_SHARE = np.array([name.endswith("_share") for name in _FIGURES])


class Setting(NamedTuple):
    candidate: str
    stage: Stage
    tokens: Tokens


NO_DRAFTER = Setting(BASELINE, "baseline", 0)


@dataclass
class _Round:
    # The setting that stands for the round's engine: its K=0, or the only one that it has.
    reference: Setting
    start: object
    resumption: int
    tables: dict[Setting, Table] = field(default_factory=dict)


class Comparison:
    """A snapshot of the runs so far, so make a new one after a round."""

    def __init__(self, results: Results) -> None:
        self._levels = list(results.settings.levels)
        self._rounds = _rounds(results)
        # With the same options, K=0 can seem faster than no drafter only if the machine was.
        self._no_faster = {
            Setting(one.name, "sweep", 0)
            for one in results.candidates
            if one.deployment.engine == results.baseline.engine
        }
        self._references = {s: one.reference for one in self._rounds for s in one.tables}
        self._references |= {one.reference: one.reference for one in self._rounds}
        self._columns = [s for s, reference in self._references.items() if s != reference]
        rows = [(n, s, t) for n, one in enumerate(self._rounds) for s, t in one.tables.items()]
        design = np.zeros((len(rows), len(self._columns) + len(self._rounds)))
        for row, (number, setting, _) in enumerate(rows):
            design[row] = self._indicator(setting)
            design[row, len(self._columns) + number] = 1
        shape = (len(rows), len(self._levels), len(_FIGURES))
        observed = np.reshape([table for *_, table in rows], shape)
        self._covariance = np.linalg.pinv(design.T @ design)
        self._fitted = np.tensordot(self._covariance @ design.T, observed, 1)
        self._residuals = observed - np.tensordot(design, self._fitted, 1)
        self._degrees = (design.shape[0] - design.shape[1]) * len(self._levels)
        # Each round, with what its reference gave in it, or would have given.
        self._speeds = list(zip(self._rounds, self._fitted[len(self._columns) :], strict=True))

    def figures(self, setting: Setting) -> ByLevel | None:
        """None if it was not measured."""
        if (reference := self._references.get(setting)) is None:
            return None
        table = self._anchor + self._offset(reference) + self._effect(setting)
        rows = np.where(_IS_SHARE, table.clip(0, 1).round(9), np.exp(table))
        return {
            level: Figures(**dict(zip(_FIGURES, map(float, row), strict=True)))
            for level, row in zip(self._levels, rows, strict=True)
        }

    def reference(self, setting: Setting) -> Setting:
        return self._references.get(setting, setting)

    def rounds_of(self, setting: Setting) -> int:
        return sum(setting in one.tables for one in self._rounds)

    def resumptions(self, reference: Setting) -> list[int]:
        """For each round that has this reference, in which resumption of the command it ran."""
        return [one.resumption for one, _ in self._of(reference)]

    def baseline_starts(self) -> int:
        return len(_by_start(self._of(NO_DRAFTER)))

    def drift(self, objective: Objective) -> float:
        first, *_, last = [self._speed(t, objective) for _, t in self._of(NO_DRAFTER)] * 2
        return math.exp(last - first)

    def noise(self, objective: Objective) -> tuple[float, int]:
        """The standard deviation of a setting's score in one round, and its degrees of freedom."""
        if not self._degrees:  # No two settings have met twice, so the drift counts as noise too.
            return self._round_noise(objective)
        squares = float(np.sum(self._residuals[:, :, _FIGURES.index(objective.figure)] ** 2))
        averaged = 1 if objective.limited else len(objective.levels)
        return math.sqrt(squares / self._degrees / averaged), self._degrees

    def half_width(self, one: Setting, other: Setting, objective: Objective) -> float:
        """Of the 95% interval of the difference between two scores."""
        contrast = self._indicator(one) - self._indicator(other)
        within = _width(*self.noise(objective), float(contrast @ self._covariance @ contrast))
        references = {self.reference(one), self.reference(other)}
        if len(references) == 1:
            return within
        weight = sum(1 / max(1, len(self._of(reference))) for reference in references)
        across = _width(*self._round_noise(objective), weight)
        ranges = (self._range_of_starts(each, objective) for each in {*references, NO_DRAFTER})
        return math.hypot(within, across) + max(ranges) / 2

    def _indicator(self, setting: Setting) -> Table:
        return np.array([s == setting for s in self._columns] + [0] * len(self._rounds), float)

    def _of(self, reference: Setting) -> list[tuple[_Round, Table]]:
        return [pair for pair in self._speeds if pair[0].reference == reference]

    @cached_property
    def _baselines(self) -> dict[int, Table]:
        """The figures with no drafter, in each resumption that has them."""
        tables: dict[int, list[Table]] = {}
        for one, table in self._of(NO_DRAFTER):
            tables.setdefault(one.resumption, []).append(table)
        return {number: np.mean(some, axis=0) for number, some in tables.items()}

    @property
    def _anchor(self) -> Table:
        """The speed that all figures are scaled to is the machine's latest."""
        return self._baselines[max(self._baselines)] if self._baselines else self._speeds[0][1]

    def _offset(self, reference: Setting) -> Table:
        """From no drafter to a reference. It is 0 until both have run."""
        starts = _by_start(self._gaps(reference)) if reference != NO_DRAFTER else []
        if not starts:
            return np.zeros_like(self._anchor)
        offset: Table = np.mean([np.mean(gaps, axis=0) for gaps in starts], axis=0)
        if reference in self._no_faster and offset[:, _FIGURES.index("token_ms")].mean() < 0:
            return np.zeros_like(offset)
        return offset

    def _gaps(self, reference: Setting) -> Iterator[tuple[_Round, Table]]:
        """A fresh start has no K=0, but the sweep shows how far its K is from that."""
        for one, table in self._speeds:
            if (baseline := self._baselines.get(one.resumption)) is None:
                continue
            swept = one.reference._replace(stage="sweep")
            if one.reference == reference:
                yield one, table - baseline
            elif one.reference.stage == "confirm" and self.reference(swept) == reference:
                yield one, table - self._effect(swept) - baseline

    def _effect(self, setting: Setting) -> Table:
        """From its reference to a setting."""
        return np.asarray(np.tensordot(self._indicator(setting), self._fitted, 1), np.float64)

    def _speed(self, table: Table, objective: Objective) -> float:
        rows = [self._levels.index(level) for level in objective.levels]
        value = float(np.mean(table[rows, _FIGURES.index(objective.figure)]))
        return value if objective.figure == "tokens_per_second" else -value

    def _round_noise(self, objective: Objective) -> tuple[float, int]:
        """How the machine's speed varies from round to round of one start."""
        groups = [[self._speed(t, objective) for t in ts] for ts in _by_start(self._speeds)]
        degrees = sum(len(group) - 1 for group in groups)
        squares = sum(float(np.var(group)) * len(group) for group in groups)
        return math.sqrt(squares / max(1, degrees)), degrees

    def _range_of_starts(self, reference: Setting, objective: Objective) -> float:
        """The most that two starts disagree on how a reference compares with no drafter."""
        starts = _by_start(self._gaps(reference))
        speeds = [self._speed(np.mean(gaps, axis=0), objective) for gaps in starts]
        return max(speeds, default=0) - min(speeds, default=0)


def _width(deviation: float, degrees: int, weight: float) -> float:
    return t_quantile(max(1, degrees)) * deviation * math.sqrt(max(0, weight))


def _by_start(speeds: Iterable[tuple[_Round, Table]]) -> list[list[Table]]:
    groups: dict[object, list[Table]] = {}
    for one, table in speeds:
        groups.setdefault(one.start, []).append(table)
    return list(groups.values())


def _rounds(results: Results) -> list[_Round]:
    groups: dict[tuple[Setting | int, int], list[Run]] = {}
    for run in results.counted_runs():
        # Unpaired runs have no round in common, so each setting counts as a start of its own.
        start = _setting(run) if run.start is None else run.start
        groups.setdefault((start, run.repeat), []).append(run)
    rounds = []
    for (start, _), runs in groups.items():
        began = results.starts[start] if isinstance(start, int) else None
        one = _Round(_reference(results, began, runs), start, began.resumption if began else 0)
        for setting, table in _tables(runs, list(results.settings.levels)):
            one.tables[one.reference if setting.tokens == 0 else setting] = table
        if one.tables:
            rounds.append(one)
    return rounds


def _reference(results: Results, start: Start | None, runs: Sequence[Run]) -> Setting:
    if start is None or len(set(map(_setting, runs))) == 1:
        return _setting(runs[0])
    if start.k0_is_baseline:
        return NO_DRAFTER
    # K=0 turns the lookup off, so it is the same setting with the lookup and without.
    plain = next(one.adds_lookup_to for one in results.candidates if one.name == start.candidate)
    return Setting(plain or start.candidate, "sweep", 0)


def _setting(run: Run) -> Setting:
    return Setting(run.candidate, run.stage, run.tokens)


def _tables(runs: Sequence[Run], levels: Sequence[Level]) -> Iterator[tuple[Setting, Table]]:
    for setting in dict.fromkeys(map(_setting, runs)):
        own = {run.level: run.figures for run in runs if _setting(run) == setting}
        if len(own) == len(levels):
            table = np.array([[getattr(own[at], name) for name in _FIGURES] for at in levels])
            yield setting, np.log(table, out=table, where=~_IS_SHARE)
