"""`draftgate tune` beside the sweep that it replaces: a start of `vllm serve` for each K.

Both have the same prompts, lengths, repeats and GEMM kernel. That sweep gives the time to beat, but
its starts differ by more than its values of K do. So the choice is judged by new runs of every
setting in turn on one gateway, and the sweep's own ranking is printed beside that.

Each part is printed once it is known, and kept in the folder. No server is started after
`_MINUTES`; the same `--folder` then adds the rest.
"""

import argparse
import asyncio
import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean, geometric_mean

from app.errors import DraftgateError
from app.measure.client.endpoint import Endpoint
from app.measure.intervals import Ratio, mean_ratio
from app.measure.launch.launcher import Gateway, Launcher
from app.measure.tune.folder import RESULTS, read_results
from app.measure.tune.measure import Meter
from app.measure.tune.results import Candidate, K, Results
from app.workloads import sample_workload
from benchmarks.serving.measure import pair_setup
from scripts import models
from testkit.servers import PEER, ServerSetup, describe_hardware, same_kernel_flags

TIME_TARGET, CHOICE_TARGET = 1 / 3, 0.97
_K_VALUES = (1, 2, 3, 4, 5, 6)
_METHODS = ("draft-model", "ngram")
_LOAD = ["--workload=code", "--in-order", "--temperature=0"]
_LOAD += ["--concurrency=1,2,4", "--requests=2,2,4", "--max-tokens=32"]
_MINUTES = 39
# After a round of every setting, the choice and its nearest rivals get this many more.
_RIVALS, _MORE_ROUNDS = 3, 2
_TIMEOUT_SECONDS = 900

# The tokens/s of each K that took its turn on one engine, at one concurrency.
Block = dict[str, float]


@dataclass(frozen=True)
class Swept:
    method: str
    tokens: int
    # The geometric mean of its runs.
    tokens_per_second: float
    seconds: float
    # The part of that time that was spent on starting, warming up and stopping.
    restart_seconds: float


def measure(args: argparse.Namespace, folder: Path) -> bool:
    deadline, setup = time.monotonic() + 60 * _MINUTES, pair_setup()
    for name in (setup.model, setup.drafter):
        models.download(name)
    results = _tune(setup, folder / "tuned")
    _print_tune(results)

    choice = _choice(results)
    first, *others = sorted(results.candidates, key=lambda one: _method(one) != choice[0])
    blocks = {_method(first): _paired(first, results, folder, choice)}
    share = _print_paired(blocks, choice)

    # Not in order of K, or a drift would pass for a trend.
    order = [*_K_VALUES[1::2], *_K_VALUES[::2]]
    points = [("none", 0), *((method, k) for k in order for method in _METHODS)]
    one_of_each = 1 + len(_METHODS)
    rows = _sweep(setup, points[:one_of_each], results, folder, math.inf)
    ratio = _print_sweep(results, rows, points, choice)

    for candidate in others:
        if time.monotonic() < deadline:
            blocks[_method(candidate)] = _paired(candidate, results, folder, choice)
            share = _print_paired(blocks, choice)
    for count in range(len(rows) + 1, len(points) + 1):
        if len(rows := _sweep(setup, points[:count], results, folder, deadline)) < count:
            break
        ratio = _print_sweep(results, rows, points, choice)
    if len(rows) < len(points) or len(blocks) < len(results.candidates):
        _print(f"That is all for {_MINUTES} minutes. For the rest, pass --folder={folder}.")
    return share >= CHOICE_TARGET and ratio < TIME_TARGET


def _tune(setup: ServerSetup, out: Path) -> Results:
    if not (out / "report.html").exists():
        command = [str(Path(sys.executable).with_name("draftgate")), "tune", setup.model]
        command += ["--spec-lookup=off"]  # The sweep has none either.
        command += [f"--candidate=draft-model:{setup.drafter}", "--candidate=ngram", "--repeats=2"]
        command += [f"--k={','.join(map(str, _K_VALUES))}", *_LOAD, *setup.flags, f"--out={out}"]
        if subprocess.run(command, stdout=sys.stderr).returncode:
            raise DraftgateError("`draftgate tune` failed. Its output above has the cause.")
    return read_results(out / RESULTS)


def _method(candidate: Candidate) -> str:
    return str(candidate.deployment.drafter.method)


def _choice(results: Results) -> tuple[str, K]:
    chosen = results.recommendation
    assert chosen is not None
    methods = {one.name: _method(one) for one in results.candidates}
    return methods.get(chosen.candidate or "", "none"), chosen.tokens or 0


def _meter(gateway: Gateway, results: Results) -> Meter:
    settings = results.settings
    workload = sample_workload(settings.workload, max(settings.requests.values()), in_order=True)
    return Meter(gateway, settings, workload)


def _paired(
    candidate: Candidate, results: Results, folder: Path, choice: tuple[str, K]
) -> list[Block]:
    record = folder / f"paired-{_method(candidate)}.json"
    if not record.exists():
        chosen = choice[1] if choice[0] == _method(candidate) else None
        blocks = asyncio.run(_in_turn(candidate, results, record.with_suffix(".log"), chosen))
        record.write_text(json.dumps(blocks))
    return list(json.loads(record.read_text()))


async def _in_turn(
    candidate: Candidate, results: Results, log: Path, chosen: K | None
) -> list[Block]:
    """It shares no run with `tune`, and none of its statistics."""
    prompts, launcher = results.prompts, Launcher({}, os.environ, *[_TIMEOUT_SECONDS] * 2)
    assert prompts is not None
    blocks: list[Block] = []
    async with launcher.serving(candidate.deployment, log, admin=True) as gateway:
        meter = _meter(gateway, results)

        async def take_turns(values: Sequence[K]) -> None:
            for level in results.settings.requests:
                block, turn = {}, 2 * len(blocks) % len(values)
                for tokens in [*values[turn:], *values[:turn]][:: (-1) ** len(blocks)]:
                    await gateway.speculation(pin=tokens)
                    run = await meter.measure(prompts, level)
                    block[str(tokens)] = run.load.tokens_per_second
                print(f"{candidate.name}, concurrency {level}: {block}", file=sys.stderr)
                blocks.append(block)

        await gateway.speculation(pin=_K_VALUES[-1])
        await meter.warm_up(prompts)
        values: list[K] = [0, *candidate.tokens]
        await take_turns(values)
        if chosen is not None:
            rivals = [k for k in values if k != chosen]
            rivals.sort(key=lambda k: -_ratio(blocks, k, chosen).value)
            for _ in range(_MORE_ROUNDS):
                await take_turns([chosen, *rivals[:_RIVALS]])
    return blocks


def _ratio(blocks: Sequence[Block], one: K | str, other: K | str) -> Ratio:
    a, b = str(one), str(other)
    return mean_ratio([block[a] / block[b] for block in blocks if a in block and b in block])


def _sweep(
    setup: ServerSetup,
    points: Sequence[tuple[str, int]],
    results: Results,
    folder: Path,
    deadline: float,
) -> list[Swept]:
    record = folder / "sweep.jsonl"
    record.touch()
    rows = [Swept(**json.loads(line)) for line in record.read_text().splitlines()]
    for point in points[len(rows) :]:
        if time.monotonic() < deadline:
            rows.append(_restart(setup, *point, results, folder))
            record.write_text("".join(f"{json.dumps(asdict(row))}\n" for row in rows))
            print(rows[-1], file=sys.stderr)
    return rows


def _restart(setup: ServerSetup, method: str, tokens: int, results: Results, folder: Path) -> Swept:
    flags = [*setup.flags, *same_kernel_flags()]
    if tokens:
        flags += [f"--spec-method={method.replace('-', '_')}", f"--spec-tokens={tokens}"]
        flags += [f"--spec-model={setup.drafter}"] * (method == "draft-model")
    settings, prompts, began = results.settings, results.prompts, time.monotonic()
    assert prompts is not None
    with replace(setup, flags=flags).start(PEER, folder) as server:
        meter = _meter(Gateway(Endpoint(server.url), setup.model, "", server.log), results)
        asyncio.run(meter.warm_up(prompts))
        levels = [*settings.requests] * settings.repeats
        runs = [asyncio.run(meter.measure(prompts, level)).load for level in levels]
    seconds = time.monotonic() - began
    speed = geometric_mean(run.tokens_per_second for run in runs)
    return Swept(method, tokens, speed, seconds, seconds - sum(run.seconds for run in runs))


def _print(*lines: str) -> None:
    print(*lines, "", sep="\n", flush=True)


def _print_tune(results: Results) -> None:
    assert results.recommendation is not None
    _print(
        describe_hardware(),
        results.recommendation.sentence,
        f"tune: {results.seconds:.0f} s, for {len(results.starts)} starts and {len(results.runs)} "
        f"runs. Runs took {sum(run.seconds for run in results.runs):.0f} s, verification "
        f"{sum(start.verify_seconds for start in results.starts):.0f} s and starts "
        f"{sum(start.seconds_to_ready for start in results.starts):.0f} s.",
    )


def _print_paired(blocks: Mapping[str, Sequence[Block]], choice: tuple[str, K]) -> float:
    """Return the choice's share of the best speed. Across methods, that goes through K=0."""
    method, tokens = choice
    gain = _ratio(blocks[method], tokens, 0).value if tokens else 1
    lines, shares = [], {"itself": 1.0}
    for name, own in blocks.items():
        for k in sorted(own[0]):
            over_zero, setting = _ratio(own, k, 0), f"{name}, K={k}"
            direct = _ratio(own, tokens, k) if name == method else None
            shares[setting] = direct.value if direct else gain / over_zero.value
            share = direct or f"{shares[setting]:.2f}"
            lines.append(f"{setting}: {over_zero} of K=0. The choice has {share} of its speed.")
    best = min(shares, key=shares.__getitem__)
    _print(
        f"Measured in turn, on one gateway for each of {', '.join(blocks)}:",
        *lines,
        f"The choice has {shares[best]:.3f} of the best, {best} (target {CHOICE_TARGET}).",
    )
    return shares[best]


def _print_sweep(
    results: Results,
    rows: Sequence[Swept],
    points: Sequence[tuple[str, int]],
    choice: tuple[str, K],
) -> float:
    """Return tune's share of the time. A start still to come counts as its method's mean."""
    speeds = {(row.method, row.tokens): row.tokens_per_second for row in rows}
    lines = [f"The sweep by restarts, after {len(rows)} of its {len(points)} starts:"]
    lines += [f"{m}, K={k}: {v / speeds['none', 0]:.3f}x" for (m, k), v in sorted(speeds.items())]
    if chosen := next((speed for point, speed in speeds.items() if point == choice), None):
        lines.append(f"The choice has {chosen / max(speeds.values()):.3f} of the best of these.")

    def total(field: str) -> float:
        alike = ([row for row in rows if row.method == method] for method, _ in points)
        return sum(fmean(getattr(row, field) for row in some) for some in alike)

    each_k = total("seconds")
    each_load = each_k + (len(results.settings.requests) - 1) * total("restart_seconds")
    unverified = results.seconds - sum(start.verify_seconds for start in results.starts)
    how = "measured" if len(rows) == len(points) else "estimated from the starts so far"
    for name, seconds in (
        (f"A start for each K, {how}", each_k),
        ("A start for each K and concurrency, counted from those starts", each_load),
    ):
        lines.append(
            f"{name}: {seconds:.0f} s. tune takes {results.seconds / seconds:.3f}, "
            f"or {unverified / seconds:.2f} unverified."
        )
    _print(*lines)
    return results.seconds / each_load
