"""What both servers are given, as a list of turns."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice, zip_longest
from pathlib import Path

from app.errors import UsageError
from app.workloads import Conversation, Prompt, load_workload
from benchmarks.paired.renames import renames
from benchmarks.paired.structured import structured_prompts

EDITS, CHAT, DOCUMENTS = "edits", "chat", "documents"
# `SAMPLED` is chat at temperature 1. `FULL` is chat in a KV cache that it just fills.
SAMPLED, STRUCTURED, FULL = "sampled", "structured", "full"
# With no drafter, this has a block of 128 tokens for each of 24 requests, and two more.
FULL_CACHE_BYTES = 700_000_000
_MAX_FULL_CHARACTERS = 200
# Spec-Bench's categories whose questions come with a document.
_WITH_DOCUMENT = ("rag", "summarization")


@dataclass(frozen=True)
class PairedWorkload:
    text: str
    concurrency: int
    turns: int
    max_tokens: int

    def __str__(self) -> str:
        return self.text if self.concurrency == 1 else f"{self.text}-{self.concurrency}"

    def waves(self, data: Path, times: int = 1) -> list[list[Prompt]]:
        """At least `turns` x `times` of them, and then as many more as repeat no prompt."""
        prompts = self._prompts(data)
        turns, cycled = max(self.turns * times, len(prompts) // self.concurrency), cycle(prompts)
        return [list(islice(cycled, self.concurrency)) for _ in range(turns)]

    def _prompts(self, data: Path) -> list[Prompt]:
        if self.text == STRUCTURED:
            return structured_prompts()
        texts = prompts_of(self.text, data)
        if self.text == EDITS and self.concurrency == 1:
            texts = [*texts, *renames()]
        if self.text == FULL:  # With its answer, each must fit one block.
            texts = [one for one in texts if len(one[0]["content"]) <= _MAX_FULL_CHARACTERS]
        extra = {"temperature": 1} if self.text == SAMPLED else {}
        return [Prompt(one, f"prompt {n}", extra=extra) for n, one in enumerate(texts, 1)]


PAIRED_WORKLOADS = {
    str(work): work
    for work in (
        PairedWorkload(EDITS, 1, 6, 80),
        PairedWorkload(CHAT, 1, 6, 48),
        PairedWorkload(SAMPLED, 1, 6, 48),
        PairedWorkload(STRUCTURED, 1, 6, 64),
        PairedWorkload(FULL, 24, 3, 40),
        PairedWorkload(DOCUMENTS, 1, 4, 48),
        PairedWorkload(CHAT, 16, 3, 24),
        PairedWorkload(EDITS, 16, 3, 48),
        PairedWorkload(CHAT, 64, 2, 16),
        PairedWorkload(EDITS, 64, 2, 32),
    )
}


def prompts_of(text: str, data: Path) -> Sequence[Conversation]:
    """Spec-Bench's prompts are interleaved by category."""
    if text == EDITS:
        return load_workload("code-edit")
    path = data / "workloads" / "spec_bench.jsonl"
    if not path.exists():
        raise UsageError(
            f"{path} is not here. Put Spec-Bench's question.jsonl there, or set --data."
        )
    categories: dict[str, list[Conversation]] = {}
    for question in map(json.loads, path.read_text().splitlines()):
        if (question["category"] in _WITH_DOCUMENT) == (text == DOCUMENTS):
            prompt = [{"role": "user", "content": question["turns"][0]}]
            categories.setdefault(question["category"], []).append(prompt)
    return list(filter(None, chain(*zip_longest(*categories.values()))))
