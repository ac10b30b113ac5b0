"""An agent's recorded conversations as requests, with a real draft model's tokens."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.lookup.simulator import KnownAnswer
from benchmarks.serving.measure import pair_setup
from scripts import models

_CONVERSATIONS = 6


def conversations_in(data: Path) -> Path | None:
    """None if the file is missing. The part that needs it is then left out."""
    if (path := data / "workloads" / "tau_airline.jsonl").exists():
        return path
    print(f"A part of the lookup is left out, because {path} is not here.", file=sys.stderr)
    return None


def recorded(path: Path, kept: Path) -> list[KnownAnswer]:
    """Running the draft model takes minutes, so the result is cached in `kept`."""
    if not kept.exists():
        kept.write_text(json.dumps([asdict(request) for request in _read(path)]))
    return [KnownAnswer(**fields) for fields in json.loads(kept.read_text())]


def _read(path: Path) -> Iterator[KnownAnswer]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    models.download(name := pair_setup().drafter)
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for line in path.read_text().splitlines()[:_CONVERSATIONS]:
        tokens: list[int] = []
        answers = []
        for message in json.loads(line)["messages"]:
            head = tokenizer.encode(f"\n<|im_start|>{message['role']}\n")
            body = tokenizer.encode(f"{_text(message)}<|im_end|>")
            if len(tokens) + len(head) + len(body) > model.config.max_position_embeddings:
                break
            tokens += head + body
            if message["role"] == "assistant":
                answers.append((len(tokens) - len(body), len(tokens)))
        with torch.inference_mode():
            hidden = model.model(torch.tensor([tokens])).last_hidden_state[0]
            for start, end in answers:
                guesses = model.lm_head(hidden[start - 1 : end - 1]).argmax(dim=-1).tolist()
                yield KnownAnswer(tokens[:start], tokens[start:end], guesses)


def _text(message: dict[str, Any]) -> str:
    """Tool calls are written as Hermes writes them."""
    text: str = message["content"] or ""
    for call in message.get("tool_calls") or ():
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        text += f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    return text
