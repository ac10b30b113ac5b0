"""What learning takes from serving: a gateway that promotes nothing, against one without it."""

import argparse
import asyncio
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from app.errors import DraftgateError, UsageError
from app.measure.client.endpoint import Endpoint
from app.measure.client.load import run_load
from app.measure.client.spec import LoadSpec
from app.measure.intervals import mean_ratio
from app.workloads import Prompt
from benchmarks.learning import traffic
from benchmarks.learning.gateways import gateway
from benchmarks.train import SMALL
from testkit.process import ServerProcess
from testkit.servers import describe_hardware

MIN_WHILE_TRAINING, MIN_WHILE_CAPTURING = 0.88, 0.98
_TOKENS = 128
# With so small a share, the trainer takes requests in and never gets a step.
_NO_TIME = "--learn-share=1e-9"


def measure(args: argparse.Namespace, folder: Path) -> bool:
    if not (head := folder / "after-math").exists():
        raise UsageError("This part needs a head. Run `--only learn-head` with the same --folder.")
    print(describe_hardware())
    questions, met = traffic.math_questions(args.data)[0][::-1], []
    flags = [f"--spec-model={head}", "--spec-tokens=2"]
    # A turn with training is long enough for the other side's turn to fill the trainer's savings.
    loads = (
        ("capture alone", [_NO_TIME], 1, 12, MIN_WHILE_CAPTURING),
        ("training", ["--learn-min-gain=100"], 5, 6, MIN_WHILE_TRAINING),
    )
    with gateway(SMALL, folder / "plain.log", *flags) as plain:
        for name, own, waves, turns, bound in loads:
            with (
                tempfile.TemporaryDirectory() as learnt,
                gateway(SMALL, folder / "cost.log", *flags, f"--learn={learnt}", *own) as learning,
            ):
                size = waves * traffic.CONCURRENCY
                prompts = [questions[n * size :][:size] for n in range(1 + turns * args.waves)]
                questions = questions[len(prompts) * size :]
                met.append(_compare(name, plain, learning, prompts) >= bound)
    return all(met)


def _compare(
    name: str, plain: ServerProcess, learning: ServerProcess, turns: Sequence[Sequence[Prompt]]
) -> float:
    """The first turn only warms both up, and gives the trainer something to train on."""
    while not traffic.scrape(learning).gauges["learning_state/waiting"]:
        time.sleep(1)
    children = psutil.Process(learning.process.pid).children()
    (trainer,) = (child for child in children if "learn" in child.cmdline())
    ratios, seconds, trained, captured, sent = [], 0.0, 0.0, 0.0, 0
    for number, prompts in enumerate(turns):
        # The idle gateway's trainer would take the cores from the other gateway.
        _suspend_between_steps(trainer)
        try:
            theirs, _ = _throughput(plain, prompts)
        finally:
            trainer.resume()
        before = traffic.scrape(learning).counters
        ours, elapsed = _throughput(learning, prompts)
        grown = traffic.scrape(learning).counters - before
        if number:
            ratios.append(ours / theirs)
            seconds, trained = seconds + elapsed, trained + grown["learning_seconds"]
            captured, sent = captured + grown["learning_captured_tokens"], sent + len(prompts)
    print(
        f"Throughput with {name}: {mean_ratio(ratios)}. The trainer took {trained / seconds:.1%} "
        f"of the time, and {captured / sent:.0f} tokens were captured for each request.",
        flush=True,
    )
    return mean_ratio(ratios).value


def _suspend_between_steps(trainer: psutil.Process) -> None:
    """Within a step, the trainer would count the pause against its share."""
    while trainer.cpu_percent(0.2) > 20:
        pass
    trainer.suspend()


def _throughput(server: ServerProcess, prompts: Sequence[Prompt]) -> tuple[float, float]:
    load, began = LoadSpec(SMALL, prompts, _TOKENS), time.monotonic()
    result = asyncio.run(run_load(Endpoint(server.url), load, len(prompts), traffic.CONCURRENCY))
    if result.failures:
        raise DraftgateError(f"A request failed: {result.failures[0]}. See {server.log}.")
    return result.tokens_per_second, time.monotonic() - began
