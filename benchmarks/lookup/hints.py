"""The time that making and tokenizing a request's hints adds to its TTFT. There is no engine."""

import argparse
import json
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from app.speculation.lookup.hints import MAX_CHARACTERS, hints_for
from benchmarks.lookup.recorded import conversations_in
from benchmarks.paired.structured import structured_prompts
from benchmarks.serving.measure import pair_setup
from benchmarks.serving.report import table
from scripts import models
from testkit.servers import describe_hardware

Body = dict[str, Any]

# The bound for any one request.
_MAX_MS = 20


def measure(args: argparse.Namespace, folder: Path) -> bool:
    if (conversations := conversations_in(args.data)) is None:
        return True
    from transformers import AutoTokenizer

    models.download(name := pair_setup().drafter)
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    render = partial(tokenizer.apply_chat_template, tokenize=False)

    def hints(body: Body) -> None:
        if text := hints_for(body, render):
            tokenizer.encode(text, verbose=False)

    def prompt(body: Body) -> None:
        tokenizer.encode(render(body["messages"]), verbose=False)

    structured = [{"messages": one.messages, **one.extra} for one in structured_prompts()]
    tools = [tool for body in structured for tool in body.get("tools", ())]
    workloads = {
        "A schema or a tool": structured,
        f"An agent's turns, with {len(tools)} tools": list(_agent_turns(conversations, tools)),
        "A numbered file that fills the hints": [_numbered_file()],
    }
    times = {name: (_times(hints, some), _times(prompt, some)) for name, some in workloads.items()}
    lines = [(name, *map(_cell, both)) for name, both in times.items()]
    print(f"{describe_hardware()}. Milliseconds a request: median (longest)\n")
    print(table(("Requests", "Hints", "The prompt's own tokenizing"), lines), end="\n\n")
    return all(max(of_hints) <= _MAX_MS for of_hints, _ in times.values())


def _times(work: Callable[[Body], None], bodies: list[Body]) -> list[float]:
    return [1000 * min(timeit.repeat(partial(work, one), number=1, repeat=3)) for one in bodies]


def _cell(times: list[float]) -> str:
    return f"{median(times):.2f} ({max(times):.2f})"


def _agent_turns(path: Path, tools: list[Body]) -> Iterator[Body]:
    for line in path.read_text().splitlines():
        messages = [one | {"content": one["content"] or ""} for one in json.loads(line)["messages"]]
        for turn, message in enumerate(messages):
            if message["role"] == "assistant":
                yield {"messages": messages[:turn], "tools": tools}


def _numbered_file() -> Body:
    lines = Path(argparse.__file__).read_text()[:MAX_CHARACTERS].splitlines()
    text = "".join(f"{number}\t{line}\n" for number, line in enumerate(lines, 1))
    return {"messages": [{"role": "user", "content": text}]}
