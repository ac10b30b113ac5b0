"""What both servers are given, as a list of turns."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice, zip_longest
from pathlib import Path

from app.errors import UsageError
from app.workloads import Conversation, load_workload

EDITS, CHAT, DOCUMENTS = "edits", "chat", "documents"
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

    def waves(self, data: Path, times: int = 1) -> list[list[Conversation]]:
        prompts = cycle(prompts_of(self.text, data))
        return [list(islice(prompts, self.concurrency)) for _ in range(self.turns * times)]


PAIRED_WORKLOADS = {
    str(work): work
    for work in (
        PairedWorkload(EDITS, 1, 6, 80),
        PairedWorkload(CHAT, 1, 6, 48),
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
