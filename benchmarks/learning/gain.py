"""What a drafter gains by learning. Weights that are in the folder already are not learnt again."""

import argparse
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from app.config import Deployment, load_deployment
from app.learning.folder import LearningFolder
from app.utils.hardware import GIB
from app.workloads import Prompt
from benchmarks.learning import traffic
from benchmarks.learning.gateways import compare, gateway, longest_stall
from benchmarks.train import SMALL
from scripts import models
from scripts.trial import PAIR
from testkit.servers import describe_hardware
from testkit.trained import stock_acceptance

MIN_ACCEPTANCE_LENGTH, MIN_SPEED_ON_CODE, MIN_RETAINED = 1.6, 1.25, 0.9
MAX_STALL_SECONDS, MAX_MEMORY_GROWTH = 1, 1.05
_SHARE = "--learn-share=0.5"


def head(args: argparse.Namespace, folder: Path) -> bool:
    """From nothing on GSM8K, and then on code."""
    print(describe_hardware())
    (math, unseen_math), (code, unseen_code) = (
        traffic.math_questions(args.data),
        traffic.code_questions(),
    )
    first, second, met = folder / "after-math", folder / "after-code", []
    if not second.exists():
        learnt, memory = folder / "learnt-head", []
        with gateway(SMALL, folder / "learning.log", f"--learn={learnt}", _SHARE) as server:
            for prompts, kept in ((math, first), (code, second)):
                memory += traffic.send(server, prompts, args.minutes or 30)
                _keep(learnt, kept)
        # The first sixth has the trainer's start, and the first swaps.
        settled = memory[len(memory) // 6 :]
        early, late = max(settled[: len(settled) // 2 + 1]), max(settled[len(settled) // 2 :])
        print(f"Peak memory: {early / GIB:.2f} GiB in the first half, and {late / GIB:.2f} after")
        met.append(late <= MAX_MEMORY_GROWTH * early)

    best, later = (_acceptance_length(one, unseen_math, folder) for one in (first, second))
    print(f"Acceptance length at K=2 on unseen GSM8K questions, in vllm serve: {best:.2f}")
    print(f"After the code, it is {later:.2f}, or {later / best:.2f} of that", flush=True)
    met += [best >= MIN_ACCEPTANCE_LENGTH, later >= MIN_RETAINED * best]
    for lookup in ("request", "off"):
        flags = [f"--spec-lookup={lookup}"]
        with (
            gateway(SMALL, folder / "old.log", f"--spec-model={first}", *flags) as old,
            gateway(SMALL, folder / "new.log", f"--spec-model={second}", *flags) as new,
        ):
            print(f"On unseen code, against the frozen first head, with lookup={lookup}:")
            ratio = compare(SMALL, old, new, unseen_code[: 12 * args.requests], 2 * args.max_tokens)
            if lookup == "request":  # This is the default.
                stall = longest_stall(new, [str(one.absolute()) for one in (first, second)])
                met += [ratio.value >= MIN_SPEED_ON_CODE, stall < MAX_STALL_SECONDS]
    return all(met)


def pair(args: argparse.Namespace, folder: Path) -> bool:
    """The draft model of `make run`, on GSM8K. Only the stall has a bound."""
    print(describe_hardware())
    given, after = load_deployment([f"--config={PAIR}"], {}), folder / "after-pair"
    target, drafter = str(given.model), str(given.drafter.model)
    questions, unseen = traffic.math_questions(args.data)
    models.download(drafter)
    if not after.exists():
        flags = [f"--spec-model={drafter}", f"--learn={folder / 'learnt-pair'}", _SHARE]
        with gateway(target, folder / "learning-pair.log", *flags) as server:
            traffic.send(server, questions, args.minutes or 60)
        _keep(folder / "learnt-pair", after)
    with (
        gateway(target, folder / "old.log", f"--spec-model={drafter}") as old,
        gateway(target, folder / "new.log", f"--spec-model={after}") as new,
    ):
        print("On unseen GSM8K questions, against the draft model as it was published:")
        compare(target, old, new, unseen[: 6 * args.requests], args.max_tokens)
        return longest_stall(new, [drafter, str(after.absolute())]) < MAX_STALL_SECONDS


def _keep(learnt: Path, copy: Path) -> None:
    folder = LearningFolder(str(learnt))
    index = folder.read()
    assert index is not None
    if index.current is None:
        print("No candidate has been promoted, so the drafter is the one that it began with.")
    shutil.copytree(models.local_copy(str(folder.serving(index))) or "", copy)


def _acceptance_length(checkpoint: Path, prompts: Sequence[Prompt], folder: Path) -> float:
    drafter = {"method": "eagle3", "model": str(checkpoint.absolute()), "num_speculative_tokens": 2}
    engine = {"dtype": "float32", "enforce_eager": True, "max_model_len": 1024}
    engine |= {"kv_cache_memory_bytes": GIB, "gpu_memory_utilization": 0.1}
    deployment = Deployment.model_validate({"model": SMALL, "drafter": drafter, "engine": engine})
    log = folder / "vllm.log"
    return 1 + sum(stock_acceptance(deployment, prompts, log, os.environ, traffic.ANSWER_TOKENS))
