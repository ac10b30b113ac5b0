"""`draftgate tune` beside the sweep that it replaces: a start of `vllm serve` for each K.

Both have the same prompts, lengths, repeats and GEMM kernel.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import geometric_mean

from app.errors import DraftgateError
from app.lab.client.endpoint import Endpoint
from app.lab.launch.launcher import Gateway
from app.lab.tune.folder import RESULTS, read_results
from app.lab.tune.measure import Meter
from app.lab.tune.results import Results
from app.lab.workloads import read_workload
from benchmarks.serving.measure import pair_setup
from scripts import models
from testkit.servers import PEER, ServerSetup, describe_hardware, same_gemm_flags

TIME_TARGET, CHOICE_TARGET = 1 / 3, 0.97
_TOKENS = (1, 2, 3, 4, 5, 6)
_LOAD = ["--workload=code", "--concurrency=1,2,4", "--requests=2,2,4", "--max-tokens=32"]


@dataclass(frozen=True)
class Swept:
    method: str
    tokens: int
    # The geometric mean of its runs.
    tokens_per_second: float
    seconds: float
    # The part of that which went on starting, warming up and stopping.
    restart_seconds: float


def measure(args: argparse.Namespace, folder: Path) -> bool:
    setup = pair_setup()
    for name in (setup.model, setup.drafter):
        models.download(name)
    results = _tune(setup, folder / "tuned")
    record = folder / "sweep.jsonl"
    record.touch()
    rows = [Swept(**json.loads(line)) for line in record.read_text().splitlines()]
    # Not in order of K, or a drift would pass for a trend.
    order = [*_TOKENS[1::2], *_TOKENS[::2]]
    for point in [("none", 0), *((m, k) for k in order for m in ("draft-model", "ngram"))]:
        if point not in [(row.method, row.tokens) for row in rows]:
            rows.append(_restart(setup, *point, results, folder))
            record.write_text("".join(f"{json.dumps(asdict(row))}\n" for row in rows))
            print(rows[-1], file=sys.stderr)
    return _report(results, rows)


def _tune(setup: ServerSetup, out: Path) -> Results:
    if not (out / "report.html").exists():
        command = [str(Path(sys.executable).with_name("draftgate")), "tune", setup.model]
        command += ["--spec-lookup=off"]  # The sweep has none either.
        command += [f"--candidate=draft-model:{setup.drafter}", "--candidate=ngram", "--repeats=2"]
        command += [f"--k={','.join(map(str, _TOKENS))}", *_LOAD, *setup.flags, f"--out={out}"]
        if subprocess.run(command, stdout=sys.stderr).returncode:
            raise DraftgateError("`draftgate tune` failed. Its output above has the cause.")
    return read_results(out / RESULTS)


def _restart(setup: ServerSetup, method: str, tokens: int, results: Results, folder: Path) -> Swept:
    flags = [*setup.flags, *same_gemm_flags()]
    if tokens:
        flags += [f"--spec-method={method.replace('-', '_')}", f"--spec-tokens={tokens}"]
        flags += [f"--spec-model={setup.drafter}"] * (method == "draft-model")
    settings, prompts, began = results.settings, results.prompts, time.monotonic()
    assert prompts is not None
    with replace(setup, flags=flags).start(PEER, folder) as server:
        gateway = Gateway(Endpoint(server.url), setup.model, "", server.log)
        meter = Meter(gateway, settings, read_workload(settings.workload))
        asyncio.run(meter.warm_up(prompts, whole=True))
        levels = [*settings.requests] * settings.repeats
        runs = [asyncio.run(meter.measure(prompts, level)) for level in levels]
    seconds = time.monotonic() - began
    speed = geometric_mean(run.tokens_per_second for run in runs)
    return Swept(method, tokens, speed, seconds, seconds - sum(run.seconds for run in runs))


def _report(results: Results, rows: list[Swept]) -> bool:
    chosen = results.recommendation
    assert chosen is not None
    methods = {one.name: one.deployment.drafter.method for one in results.candidates}
    speeds = {(row.method, row.tokens): row.tokens_per_second for row in rows}
    best, base = max(speeds.values()), speeds["none", 0]
    choice = methods.get(chosen.candidate or "", "none"), chosen.tokens
    # `vllm serve` has no `auto`, so that is judged by its own speed-up.
    gain = chosen.speedup.value if chosen.speedup else 1
    share = next((v for point, v in speeds.items() if point == choice), gain * base) / best

    each_k = sum(row.seconds for row in rows)
    more_starts = (len(results.settings.requests) - 1) * sum(row.restart_seconds for row in rows)
    verifying = sum(start.verify_seconds for start in results.starts)
    print(f"{describe_hardware()}\n\n{chosen.sentence}\n")
    print("\n".join(f"{m}, K={k}: {v / base:.3f}x" for (m, k), v in sorted(speeds.items())))
    print(f"\nThe choice has {share:.3f} of the sweep's best (target {CHOICE_TARGET}).")
    print(f"tune: {results.seconds:.0f} s, of which {verifying:.0f} s verifying.")
    for name, seconds in (
        ("a start for each K, measured", each_k),
        ("a start for each K and concurrency, counted from those starts", each_k + more_starts),
    ):
        ratios = results.seconds / seconds, (results.seconds - verifying) / seconds
        print(
            f"{name}: {seconds:.0f} s. tune takes {ratios[0]:.2f}, or {ratios[1]:.2f} unverified."
        )
    return share >= CHOICE_TARGET and results.seconds < TIME_TARGET * (each_k + more_starts)
