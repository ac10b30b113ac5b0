"""`draftgate verify` at its defaults: on correct gateways, and on a faulty `vllm serve`."""

import argparse
import json
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from app.errors import DraftgateError
from scripts import models
from testkit.process import ServerProcess
from testkit.servers import GATEWAY, PEER, ServerSetup, describe_hardware

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GATEWAY_RUNS = 20
_WORKLOADS = ("code", "math", "chat")
_DRAFTERS = {
    "ngram": ["--spec-method=ngram", "--spec-tokens=3"],
    "draft-model": ["--spec-method=draft_model", f"--spec-model={MODEL}", "--spec-tokens=2"],
}
_FLAGS = ["--dtype=bfloat16", "--enforce-eager", "--max-model-len=1024"]
# Nothing is timed, and two such small models do more on a core each than in turn on both.
_SETUP = ServerSetup(
    MODEL, MODEL, 0, [*_FLAGS, f"--kv-cache-memory-bytes={1 << 29}"], {"OMP_NUM_THREADS": "1"}
)

VerifyJson = dict[str, Any]


def measure(args: argparse.Namespace, folder: Path) -> bool:
    models.download(MODEL)
    numbers = iter(range(GATEWAY_RUNS))
    with ThreadPoolExecutor() as pool:
        by_drafter = list(
            pool.map(lambda name: _verify_drafter(name, numbers, folder / name), _DRAFTERS)
        )
    ours = [run for _, runs in by_drafter for run in runs]
    checks = [check for run in ours for check in run["checks"]]
    margins = [one["margin"] for check in checks for one in check["differences"]]
    print(f"{describe_hardware()}\n")
    for name, (stock, runs) in zip(_DRAFTERS, by_drafter, strict=True):
        print(f"Draftgate, {name}: {dict(Counter(run['verdict'] for run in runs))}")
        print(f"vllm serve, {name}: {stock['verdict']}")
        for check in stock["checks"]:
            print(f"  {check['verdict']}, {check['name']}: {check['message']}")
    print(f"Draftgate's answers that differed: {len(margins)}, by up to {max(margins, default=0)}")
    print(f"Lowest p-value of Draftgate: {min(check['p_value'] or 1 for check in checks):.2g}")
    caught = all(stock["verdict"] == "fails" for stock, _ in by_drafter)
    return caught and all(run["verdict"] != "fails" for run in ours)


def _verify_drafter(
    name: str, numbers: Iterator[int], folder: Path
) -> tuple[VerifyJson, list[VerifyJson]]:
    """For one drafter: the result of stock `vllm serve`, and the results of the gateway."""
    drafting = replace(_SETUP, flags=[*_SETUP.flags, *_DRAFTERS[name]])
    (folder / "reference").mkdir(parents=True, exist_ok=True)
    with _SETUP.start(GATEWAY, folder / "reference") as reference:
        with drafting.start(PEER, folder) as server:
            stock = _verify(server, reference, folder / "stock.json")
        with drafting.start(GATEWAY, folder) as server:
            return stock, [
                _verify(server, reference, folder / f"{n}.json", _WORKLOADS[n % len(_WORKLOADS)])
                for n in numbers
            ]


def _verify(
    server: ServerProcess, reference: ServerProcess, path: Path, workload: str = "code"
) -> VerifyJson:
    command = [str(Path(sys.executable).with_name("draftgate")), "verify", "--json"]
    command += [f"--url={server.url}", f"--reference-url={reference.url}", f"--workload={workload}"]
    outcome = subprocess.run(command, capture_output=True, text=True)
    if not outcome.stdout:
        raise DraftgateError(outcome.stderr)
    path.write_text(outcome.stdout)
    result: VerifyJson = json.loads(outcome.stdout)
    print(f"{path}: {result['verdict']}", file=sys.stderr)
    return result
