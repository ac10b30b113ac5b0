"""`auto` on a real engine, as single requests alternate between short and long contexts."""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import httpx

from app.errors import UsageError
from app.measure.client.spec import LoadSpec
from app.measure.intervals import mean_ratio
from app.workloads import Prompt
from benchmarks.learning import traffic
from benchmarks.learning.gateways import ADMIN_KEY, gateway
from benchmarks.paired.run import run, speed
from benchmarks.paired.workloads import DOCUMENTS, prompts_of
from benchmarks.serving.measure import in_turn
from benchmarks.train import SMALL
from testkit.process import ServerProcess
from testkit.servers import describe_hardware

MIN_SHARE = 0.9
_LONG_TOKENS, _FIXED_K, _TURNS = 7900, (0, 1, 3), 6


def measure(args: argparse.Namespace, folder: Path) -> bool:
    """The head has learnt only from short requests, as most published ones have."""
    if not (head := folder / "after-code").exists():
        raise UsageError(f"{head} is not here. Run --only learn-head with this --folder first.")
    print(describe_hardware())
    flags = [f"--spec-model={head}", "--spec-lookup=off", "--max-model-len=8192"]
    questions = traffic.math_questions(args.data)[1][: _TURNS * args.waves]
    speeds: dict[str, dict[int | None, list[float]]] = defaultdict(lambda: defaultdict(list))
    with (
        gateway(SMALL, folder / "auto.log", *flags) as auto,
        gateway(SMALL, folder / "pinned.log", *flags) as pinned,
    ):
        document = _document(auto, args.data)
        for number, question in enumerate(questions):
            for context, text in (
                ("short", question.text),
                ("long", f"{document}\n\n{question.text}"),
            ):
                prompt = Prompt([{"role": "user", "content": text}], context)
                load, before = (
                    LoadSpec(SMALL, [prompt], args.max_tokens, ignore_eos=True),
                    _steps(auto),
                )
                for k in in_turn([None, *_FIXED_K], number):
                    if k is not None:
                        _pin(pinned, k)
                    speeds[context][k].append(speed(run(auto if k is None else pinned, load)))
                steps = [
                    after - earlier for after, earlier in zip(_steps(auto), before, strict=True)
                ]
                print(f"{context}: auto's steps at each K: {steps}", flush=True)
    shares = []
    for context, by_k in speeds.items():
        best = max(_FIXED_K, key=lambda k: geometric_mean(by_k[k]))
        share = mean_ratio([a / b for a, b in zip(by_k[None], by_k[best], strict=True)])
        fixed = ", ".join(f"{geometric_mean(by_k[k]):.1f} at K={k}" for k in _FIXED_K)
        print(f"{context}: tokens a second are {fixed}. auto has {share} of the best.")
        shares.append(share.value)
    return min(shares) >= MIN_SHARE


def _document(server: ServerProcess, data: Path) -> str:
    """Both servers keep it in their prefix cache after its first request."""
    text = "\n\n".join(messages[0]["content"] for messages in prompts_of(DOCUMENTS, data)[:16])
    with httpx.Client(base_url=server.url, trust_env=False) as client:
        tokens = client.post("/tokenize", json={"prompt": text}).raise_for_status().json()["tokens"]
        cut = client.post("/detokenize", json={"tokens": tokens[:_LONG_TOKENS]})
    return str(cut.raise_for_status().json()["prompt"])


def _pin(server: ServerProcess, k: int | str) -> None:
    url, body = f"{server.url}/admin/speculation", {"num_speculative_tokens": k}
    httpx.put(url, json=body, headers={"x-api-key": ADMIN_KEY}, trust_env=False).raise_for_status()


def _steps(server: ServerProcess) -> list[int]:
    _pin(server, "auto")  # This brings the counters up to date.
    return [
        int(n) for name, n in traffic.scrape(server).counters.items() if name.startswith("steps/")
    ]
