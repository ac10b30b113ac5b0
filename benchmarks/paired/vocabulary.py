"""A draft vocabulary against the draft model's whole head, on gateways and in a replay."""

import argparse
import json
from pathlib import Path

import torch
from tokenizers import Tokenizer

from app.config import load_deployment
from app.speculation.vocabulary.plan import DEFAULT_SIZE
from app.speculation.vocabulary.rows import RecentTokens
from app.workloads import Prompt
from benchmarks.learning.gateways import compare, gateway
from benchmarks.paired.workloads import CHAT, prompts_of
from scripts import models
from scripts.trial import PAIR
from testkit.servers import describe_hardware

# A sixth of SmolLM2's tokens, which is about the default's share of a large vocabulary.
_SIZE = 8192
# It has 250,002 tokens, about as many as Qwen3.5 and Gemma.
_LARGE_TOKENIZER = "FacebookAI/xlm-roberta-base"


def measure(args: argparse.Namespace, folder: Path) -> bool:
    """It has no bound, because a CPU gets no draft vocabulary by default."""
    print(describe_hardware())
    given = load_deployment([f"--config={PAIR}"], {})
    target, drafter = str(given.model), str(given.drafter.model)
    models.download(drafter)
    # At a fixed K and with no lookup, the tokens a step show only what the vocabulary loses.
    flags = [f"--spec-model={drafter}", "--spec-tokens=3"]
    prompts = [Prompt(one, CHAT) for one in prompts_of(CHAT, args.data)[: 6 * args.requests]]
    with (
        gateway(target, folder / "whole.log", *flags) as whole,
        gateway(target, folder / "part.log", *flags, f"--draft-vocab-size={_SIZE}") as part,
    ):
        print(f"On chat at K=3, {_SIZE:,} rows against the whole head, from a cold start:")
        compare(target, whole, part, prompts, args.max_tokens)
    return True


def misses(args: argparse.Namespace, folder: Path) -> bool:
    """How many tokens of GSM8K's answers the default size would lack, from a cold start."""
    tokenizer = Tokenizer.from_pretrained(_LARGE_TOKENIZER)
    recent = RecentTokens(tokenizer.get_vocab_size(), torch.device("cpu"))
    lines, counts = (args.data / "workloads/gsm8k.jsonl").read_text().splitlines(), []
    for record in map(json.loads, lines):
        prompt, answer = (
            torch.tensor(tokenizer.encode(record[n]).ids) for n in ("question", "answer")
        )
        recent.note(prompt)
        # The engine also refreshes during an answer, so it would miss somewhat fewer.
        kept = recent.last_seen.topk(DEFAULT_SIZE, sorted=False).indices
        counts.append((int(torch.isin(answer, kept, invert=True).sum()), len(answer)))
        recent.note(answer)
    missed, tokens = map(sum, zip(*counts, strict=True))
    print(f"{missed / tokens:.1%} of the tokens of {len(counts)} answers are missed.")
    return True
