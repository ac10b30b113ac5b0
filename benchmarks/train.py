"""Drafters that `draftgate train` makes here, on GSM8K's training questions and tried on its tests.

A drafter that is in the folder already is not trained again.
"""

import argparse
import asyncio
import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from app.config import Deployment, load_deployment
from app.config.export import with_drafter, without_drafter
from app.errors import DraftgateError
from app.measure.bench.results import LoadResult
from app.measure.client.counters import Counters
from app.measure.client.load import run_load
from app.measure.client.spec import LoadSpec
from app.measure.intervals import mean_ratio
from app.measure.launch.launcher import Launcher
from app.training.report import describe_data, describe_learning
from app.utils.hardware import GIB
from app.workloads import Prompt, read_workload
from benchmarks.paired.run import speed
from benchmarks.serving.measure import in_turn
from scripts.trial import PAIR
from testkit.servers import describe_hardware
from testkit.trained import deployment_of, evaluated_prompts, read_record, stock_acceptance

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The head passes if it reaches this length, and vLLM's first-position acceptance is this close
# to the trainer's.
MIN_ACCEPTANCE_LENGTH, MAX_GAP = 1.2, 0.05
ANSWER_TOKENS = 256
_ENGINE = {"max_model_len": 1024, "kv_cache_memory_bytes": GIB, "gpu_memory_utilization": 0.1}


def head(args: argparse.Namespace, folder: Path) -> bool:
    """EAGLE-3 trained from scratch: in stock vLLM, and then on `auto` with the lookup."""
    out, unseen = folder / "head", read_workload(str(args.data / "workloads/gsm8k.jsonl"))
    _train(SMALL, args.data, out, "--budget=20m", "--dtype=float32")
    reported = read_record(out).progress.best.acceptance
    at_two, as_reported = (deployment_of(out, k, **_ENGINE) for k in (2, len(reported)))
    log = folder / "vllm.log"
    length = 1 + sum(stock_acceptance(at_two, unseen, log, os.environ, ANSWER_TOKENS))
    print(f"Acceptance length at K=2 in vllm serve, on {len(unseen)} new problems: {length:.2f}")
    seen = stock_acceptance(as_reported, evaluated_prompts(out), log, os.environ)
    for name, shares in (("the trainer", reported), ("vllm serve", seen)):
        print(f"Held-out acceptance by position, {name}:", *(f"{one:.3f}" for one in shares))

    auto = deployment_of(out, "auto", **_ENGINE)
    sides = {"no drafter": without_drafter(auto), "the head, auto and the lookup": auto}
    works = {"problems": unseen[: 6 * args.requests], "code edits": read_workload("code-edit")}
    asyncio.run(_paired(sides, works, 2 * args.max_tokens, folder))
    return length >= MIN_ACCEPTANCE_LENGTH and abs(seen[0] - reported[0]) <= MAX_GAP


def pair(args: argparse.Namespace, folder: Path) -> bool:
    """The draft model of `make run`, before and after training. This part cannot fail."""
    out, given = folder / "pair", load_deployment([f"--config={PAIR}"], {})
    flags = ["--budget=60m", "--method=draft-model", f"--from={given.drafter.model}"]
    flags += ["--max-model-len=1024", "--kv-cache-memory-bytes=6G", "--dtype=bfloat16"]
    _train(str(given.model), args.data, out, *flags)
    after = deployment_of(out, 3, **_ENGINE, dtype="bfloat16")
    sides = {"before": with_drafter(after, model=given.drafter.model), "after": after}
    unseen = read_workload(str(args.data / "workloads/gsm8k.jsonl"))[: 6 * args.requests]
    asyncio.run(_paired(sides, {"problems": unseen}, 2 * args.max_tokens, folder))
    return True


def _train(model: str, data: Path, out: Path, *flags: str) -> None:
    print(describe_hardware())
    if not (out / "drafter").exists():
        command = [str(Path(sys.executable).with_name("draftgate")), "train", model, *flags]
        command += [f"--workload={data / 'workloads/gsm8k_train.jsonl'}", f"--out={out}"]
        command += [f"--max-tokens={ANSWER_TOKENS}", "--no-tune"]
        began = time.monotonic()
        if subprocess.run(command).returncode:
            raise DraftgateError(f"The training in {out} failed.")
        print(f"The command took {time.monotonic() - began:.0f} s.")
    record = read_record(out)
    print(*describe_data(record, warn=False), describe_learning(record), sep="\n", flush=True)


async def _paired(
    sides: Mapping[str, Deployment],
    works: Mapping[str, Sequence[Prompt]],
    tokens: int,
    folder: Path,
) -> None:
    """Two gateways are up, and take each request in turn."""
    launcher = Launcher({}, os.environ, start_timeout=900, timeout=900)
    async with contextlib.AsyncExitStack() as stack:
        gateways = {
            name: await stack.enter_async_context(
                launcher.serving(deployment, folder / f"side-{number}.log", admin=False)
            )
            for number, (name, deployment) in enumerate(sides.items())
        }
        for work, prompts in works.items():
            runs: dict[str, list[LoadResult]] = {name: [] for name in sides}
            for number, prompt in enumerate(prompts):
                for name in in_turn(list(sides), number):
                    load = LoadSpec(gateways[name].model, [prompt], tokens)
                    runs[name].append(await run_load(gateways[name].endpoint, load, 1, 1))
                    if failures := runs[name][-1].failures:
                        raise DraftgateError(f"A request failed: {failures[0]}.")
            ratios = [
                speed(second) / speed(first) for first, second in zip(*runs.values(), strict=True)
            ]
            print(f"{work}, {len(prompts)} of up to {tokens} tokens: speed {mean_ratio(ratios)}")
            for name, results in runs.items():
                if (counters := sum((one.counters for one in results), Counters())).drafts:
                    print(f"  {name}: {_describe(counters)}", flush=True)


def _describe(counters: Counters) -> str:
    lookup = counters.lookup_accepted, counters.lookup_verified
    return (
        f"acceptance length {1 + counters.accepted / counters.drafts:.2f}, "
        f"{counters.tokens_per_step:.2f} tokens a step; accepted of the drafter's tokens "
        f"{counters.accepted - lookup[0]:.0f} of {counters.verified - lookup[1]:.0f}, "
        f"of the lookup's {lookup[0]:.0f} of {lookup[1]:.0f}"
    )
