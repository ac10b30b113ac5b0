"""Estimate each setting's figures as if the machine had kept one speed, with their intervals.

The settings of a round take turns on one engine, so they share the machine's speed. Least squares
splits the logarithm of each figure into the round's part and the setting's effect. An effect is
relative to the round's reference, which is the engine's K=0, or its only setting if K is fixed.

Where K=0 does the same work as the baseline, the reference is the baseline itself. Any other
reference has an offset from the baseline, which comes from comparing two engine starts. Starts
from before and after an interruption are never compared, since the machine may have changed.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ..intervals import t_quantile
from .objective import ByLevel, Objective
from .results import BASELINE_SETTING, Figures, Level, Results, Run, Setting, Start

# A row for each level, and a column for each figure. All but the shares are logarithms.
Table = NDArray[np.float64]

_MIN_REPEATS = 2
_FIGURES = list(Figures.model_fields)
_IS_SHARE = np.array([name.endswith("_share") for name in _FIGURES])


@dataclass
class _Round:
    reference: Setting
    start: int
    resumption: int
    measured: dict[Setting, Table]
    # The round's part of the fit: what its reference gave in it, or would have given.
    fitted: Table = field(init=False)


class Comparison:
    """A snapshot of the runs so far, so make a new one after a round."""

    def __init__(self, results: Results) -> None:
        self._levels = list(results.settings.levels)
        self._rounds = list(_rounds(results))
        # With the baseline's engine options, K=0 can seem faster only if the machine was faster.
        self._no_faster_than_baseline = {
            Setting(one.name, "sweep", 0)
            for one in results.candidates
            if one.deployment.engine == results.baseline.engine
        }
        self._references = {s: one.reference for one in self._rounds for s in one.measured}
        self._references |= {one.reference: one.reference for one in self._rounds}

        # The unknowns are the effect of each setting that is no reference, and each round's part.
        self._columns = [s for s, reference in self._references.items() if s != reference]
        rows = [(n, s, t) for n, one in enumerate(self._rounds) for s, t in one.measured.items()]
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
        for one, table in zip(self._rounds, self._fitted[len(self._columns) :], strict=True):
            one.fitted = table

    def figures(self, setting: Setting) -> ByLevel | None:
        """The figures at the machine's latest speed, or None if the setting was not measured."""
        if (reference := self._references.get(setting)) is None:
            return None
        baselines = self._baselines
        latest = baselines[max(baselines)] if baselines else self._rounds[0].fitted
        table = latest + self._offset(reference) + self._effect(setting)
        rows = np.where(_IS_SHARE, table.clip(0, 1).round(9), np.exp(table))
        return {
            level: Figures(**dict(zip(_FIGURES, map(float, row), strict=True)))
            for level, row in zip(self._levels, rows, strict=True)
        }

    def reference(self, setting: Setting) -> Setting:
        return self._references.get(setting, setting)

    def repeats(self, setting: Setting) -> int:
        return sum(setting in one.measured for one in self._rounds)

    def resumptions(self, reference: Setting) -> list[int]:
        """For each round that has this reference, in which resumption of the command it ran."""
        return [one.resumption for one in self._rounds_of(reference)]

    def baseline_starts(self) -> int:
        return len({one.start for one in self._rounds_of(BASELINE_SETTING)})

    def drift(self, objective: Objective) -> float:
        speeds = [self._speed(one.fitted, objective) for one in self._rounds_of(BASELINE_SETTING)]
        return math.exp(speeds[-1] - speeds[0])

    def noise(self, objective: Objective) -> tuple[float, int]:
        """The standard deviation of a setting's score in one round, and its degrees of freedom."""
        if not self._degrees:  # No two settings have shared two rounds, so drift counts as noise.
            return self._round_noise(objective)
        squares = float(np.sum(self._residuals[:, :, _FIGURES.index(objective.figure)] ** 2))
        averaged = 1 if objective.counts_one_level else len(objective.levels)
        return math.sqrt(squares / self._degrees / averaged), self._degrees

    def half_width(self, one: Setting, other: Setting, objective: Objective) -> float:
        """Half the width of the 95% interval of the difference between two scores.

        It is infinite if the runs are too few to show how much they vary.
        """
        if min(self.repeats(one), self.repeats(other)) < _MIN_REPEATS:
            return math.inf
        contrast = self._indicator(one) - self._indicator(other)
        within = _half_width(*self.noise(objective), float(contrast @ self._covariance @ contrast))
        references = {self.reference(one), self.reference(other)}
        if len(references) == 1:
            return within
        weight = sum(1 / max(1, len(self._rounds_of(reference))) for reference in references)
        across = _half_width(*self._round_noise(objective), weight)
        # There are too few starts to estimate their variance. So where they disagree on an offset,
        # half of the largest disagreement is added.
        offsets = (self._offsets_by_start(each) for each in {*references, BASELINE_SETTING})
        ranges = (np.ptp([self._speed(t, objective) for t in tables] or [0]) for tables in offsets)
        return math.hypot(within, across) + float(max(ranges)) / 2

    def _indicator(self, setting: Setting) -> Table:
        return np.array([s == setting for s in self._columns] + [0] * len(self._rounds), float)

    def _rounds_of(self, reference: Setting) -> list[_Round]:
        return [one for one in self._rounds if one.reference == reference]

    @cached_property
    def _baselines(self) -> dict[int, Table]:
        """The baseline's mean figures, in each resumption that measured it."""
        tables = defaultdict(list)
        for one in self._rounds_of(BASELINE_SETTING):
            tables[one.resumption].append(one.fitted)
        return {resumption: np.mean(some, axis=0) for resumption, some in tables.items()}

    def _effect(self, setting: Setting) -> Table:
        """The difference between a setting and its reference."""
        return np.asarray(np.tensordot(self._indicator(setting), self._fitted, 1), np.float64)

    def _offset(self, reference: Setting) -> Table:
        """The difference between a reference and the baseline. It is 0 until both have run."""
        offsets = self._offsets_by_start(reference) if reference != BASELINE_SETTING else []
        if offsets:
            offset: Table = np.mean(offsets, axis=0)
            is_faster = offset[:, _FIGURES.index("token_ms")].mean() < 0
            if not (is_faster and reference in self._no_faster_than_baseline):
                return offset
        return np.zeros((len(self._levels), len(_FIGURES)))

    def _offsets_by_start(self, reference: Setting) -> list[Table]:
        offsets = defaultdict(list)
        for one in self._rounds:
            if (baseline := self._baselines.get(one.resumption)) is None:
                continue
            swept = one.reference._replace(stage="sweep")
            if one.reference == reference:
                offsets[one.start].append(one.fitted - baseline)
            elif one.reference.stage == "confirm" and self.reference(swept) == reference:
                # The winner's fresh start has no K=0, but its sweep shows how far that is from it.
                offsets[one.start].append(one.fitted - self._effect(swept) - baseline)
        return [np.mean(some, axis=0) for some in offsets.values()]

    def _speed(self, table: Table, objective: Objective) -> float:
        rows = [self._levels.index(level) for level in objective.levels]
        value = float(np.mean(table[rows, _FIGURES.index(objective.figure)]))
        return value if objective.figure == "tokens_per_second" else -value

    def _round_noise(self, objective: Objective) -> tuple[float, int]:
        """Like `noise`, but of the machine's speed from one round of a start to the next."""
        speeds = defaultdict(list)
        for one in self._rounds:
            speeds[one.start].append(self._speed(one.fitted, objective))
        degrees = len(self._rounds) - len(speeds)
        squares = sum(float(np.var(group)) * len(group) for group in speeds.values())
        return math.sqrt(squares / max(1, degrees)), degrees


def _half_width(deviation: float, degrees: int, weight: float) -> float:
    return t_quantile(degrees) * deviation * math.sqrt(max(0, weight)) if degrees else math.inf


def _rounds(results: Results) -> Iterator[_Round]:
    levels = results.settings.levels
    for number, start in enumerate(results.starts):
        for repeat in start.rounds:
            runs = [run for run in results.runs if (run.start, run.repeat) == (number, repeat)]
            settings = list(dict.fromkeys(run.setting for run in runs))
            reference = settings[0] if len(settings) == 1 else _k0_of(start, results)
            measured = {s if s.tokens else reference: _table(s, runs, levels) for s in settings}
            yield _Round(reference, number, start.resumption, measured)


def _k0_of(start: Start, results: Results) -> Setting:
    if start.k0_is_baseline:
        return BASELINE_SETTING
    # K=0 turns the lookup off, so it is the same setting with the lookup and without.
    plain = next(one.adds_lookup_to for one in results.candidates if one.name == start.candidate)
    return Setting(plain or start.candidate, "sweep", 0)


def _table(setting: Setting, runs: Sequence[Run], levels: Iterable[Level]) -> Table:
    own = {run.level: run.figures for run in runs if run.setting == setting}
    table = np.array([[getattr(own[level], name) for name in _FIGURES] for level in levels])
    np.log(table, out=table, where=~_IS_SHARE)
    return table
