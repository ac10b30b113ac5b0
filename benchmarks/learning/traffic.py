"""The traffic that a gateway learns from, and the watch on its memory meanwhile."""

import ast
import random
import sysconfig
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path

import httpx

from app.measure.status.snapshot import Snapshot
from app.utils.hardware import GIB
from app.workloads import Prompt, read_workload
from testkit.process import ServerProcess

ANSWER_TOKENS, CONCURRENCY = 256, 8
UNSEEN = 64


def math_questions(data: Path) -> tuple[list[Prompt], list[Prompt]]:
    """GSM8K's training questions, and its test questions."""
    train, test = (f"{data}/workloads/{name}.jsonl" for name in ("gsm8k_train", "gsm8k"))
    return read_workload(train), read_workload(test)[:UNSEEN]


def code_questions() -> tuple[list[Prompt], list[Prompt]]:
    """Requests for the functions of Python's own library: thousands, and some kept unseen."""
    questions = sorted(set(_function_requests()))
    random.Random(0).shuffle(questions)
    prompts = [
        Prompt([{"role": "user", "content": question}], "a function") for question in questions
    ]
    return prompts[UNSEEN:], prompts[:UNSEEN]


def _function_requests() -> Iterator[str]:
    library = Path(sysconfig.get_path("stdlib"))
    for path in [*library.glob("*.py"), *library.glob("[a-s]*/*.py")]:
        if "site-packages" in path.parts:
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
                summary = " ".join((ast.get_docstring(node) or "").partition("\n\n")[0].split())
                names = ", ".join(one.arg for one in node.args.args if one.arg != "self")
                if 40 <= len(summary) <= 300:
                    yield f"Write a Python function `{node.name}({names})`. {summary}"


def scrape(server: ServerProcess) -> Snapshot:
    snapshot = Snapshot.parse(httpx.get(f"{server.url}/metrics", trust_env=False).text)
    assert snapshot is not None
    return snapshot


def send(server: ServerProcess, prompts: Sequence[Prompt], minutes: float) -> list[int]:
    """Keep the gateway busy with greedy requests. Returns its processes' memory in each minute."""
    waiting, deadline, memory = cycle(prompts), time.monotonic() + 60 * minutes, []

    def ask() -> None:
        with httpx.Client(base_url=server.url, timeout=900, trust_env=False) as client:
            while time.monotonic() < deadline:
                body = {"messages": next(waiting).messages, "max_tokens": ANSWER_TOKENS}
                client.post(
                    "/v1/chat/completions", json=body | {"temperature": 0}
                ).raise_for_status()

    with ThreadPoolExecutor(CONCURRENCY) as clients:
        running = [clients.submit(ask) for _ in range(CONCURRENCY)]
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(60, left))
            memory.append(server.resident_bytes())
            print(f"{len(memory)} min: {_progress(server)}, {memory[-1] / GIB:.2f} GiB", flush=True)
        for client in running:
            client.result()
    return memory


def _progress(server: ServerProcess) -> str:
    seen = scrape(server)
    counts = seen.counters
    return (
        f"{counts['decode_tokens']:.0f} tokens served, {counts['learning_trained_tokens']:.0f} "
        f"trained on, a share of {seen.gauges['learning_share']:.2f}, "
        f"{counts['drafter_swaps/promoted']:.0f} promoted, "
        f"{counts['drafter_swaps/rejected']:.0f} rejected, "
        f"{counts['drafter_swaps/rolled_back']:.0f} rolled back, "
        f"{counts['learning_errors']:.0f} errors, "
        f"a score of {seen.gauges['learning_acceptance_length/now']:.2f}"
    )
