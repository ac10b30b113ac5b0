"""Play seeded traffic through the kernels and through `Search`, which is their reference."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..draft import Draft
from ..records import TOKENS, draft_of, rows_of
from ..search import Search
from ..texts import AnswerRing, SharedText
from .tables import NewRequest, Ring, Tables

MAX_REQS, LENGTH, WIDTH, VOCABULARY = 3, 700, 12, 50
# This token is outside the vocabulary, as an image's placeholder can be.
PLACEHOLDER = VOCABULARY
# The ring is so small that it wraps, and that scopes collide in its index.
RING = Ring(256, 128)
SCOPES = [0, 7, 7, 2**62, 2**62, 2**31 + 7]


class KernelMismatch(Exception):
    pass


@dataclass
class ParityRequest:
    prompt: list[int]
    prediction: list[int]
    answer: list[int]
    scope: int
    search: Search
    emitted: int
    # How many tokens of the answer `search` has been given.
    seen: int = 0


class Traffic:
    """`covered` counts the cases that came up, so that a test can tell that none was missed."""

    def __init__(self, seed: int, device: str) -> None:
        self.random = random.Random(seed)
        self.covered: Counter[str] = Counter()
        self.histories = torch.zeros(MAX_REQS, LENGTH, dtype=torch.int32, device=device)
        self.lengths = torch.zeros(MAX_REQS, dtype=torch.int32, device=device)
        # The inputs and the output of a step keep their addresses, as a CUDA graph needs.
        self.rows = torch.zeros(MAX_REQS, dtype=torch.int64, device=device)
        self.models = torch.zeros(MAX_REQS, WIDTH + 1, dtype=torch.int64, device=device)
        self.drafts = torch.zeros(MAX_REQS, WIDTH, dtype=torch.int64, device=device)
        self.tables = Tables(self.histories, self.lengths, VOCABULARY, WIDTH, RING)
        self.tables.warm_up()
        self.answers, self.common_answer = AnswerRing(*RING), self.random_tokens(28)
        self.running: dict[int, ParityRequest] = {}

    def random_tokens(self, count: int) -> list[int]:
        return self.random.choices(range(self.random.choice([4, VOCABULARY])), k=count)

    def edited(self, tokens: Sequence[int]) -> list[int]:
        tokens = list(tokens)
        for _ in range(self.random.randint(1, 3)):
            at = self.random.randrange(len(tokens) + 1)
            tokens[at : at + self.random.randint(0, 5)] = self.random_tokens(
                self.random.randint(0, 3)
            )
        return tokens

    def request(self) -> ParityRequest:
        kind = self.random.choice(["edit", "prediction", "long", "cycle", "shared", "shared"])
        prompt, prediction = self.random_tokens(self.random.choice([1, 5, 60, 300])), []
        if kind == "edit":
            answer = self.edited(prompt[-50:] + self.random_tokens(3))
            prompt[-self.random.randint(1, len(prompt))] = PLACEHOLDER
        elif kind == "cycle":
            answer = self.random_tokens(self.random.randint(1, 5)) * 10
        elif kind == "shared":
            answer = self.edited(self.common_answer)
        else:
            answer = self.random_tokens(50 if kind == "prediction" else 330)
            prediction = answer[:-50] + self.edited(answer[-50:])
        scope = self.random.choice(SCOPES)
        search = Search(prompt, prediction, SharedText(self.answers, scope) if scope else None)
        # A long request has been preempted, and comes back with more than a block of output.
        return ParityRequest(prompt, prediction, answer, scope, search, 280 * (kind == "long"))

    def write(self, req_index: int, request: ParityRequest) -> None:
        tokens = request.prompt + request.answer[: request.emitted]
        self.histories[req_index, : len(tokens)] = torch.tensor(tokens)
        self.lengths[req_index] = len(tokens)

    def admit(self) -> list[int]:
        new_reqs = []
        for req_index in sorted(set(range(MAX_REQS)) - set(self.running)):
            new = self.running[req_index] = self.request()
            self.write(req_index, new)
            prompt = len(new.prompt)
            lengths = prompt, prompt + new.emitted, prompt + len(new.answer)
            new_reqs.append(NewRequest(req_index, *lengths, new.prediction, new.scope))
        if new_reqs:
            self.tables.add(new_reqs)
        return [new.req_index for new in new_reqs]

    def step(self) -> None:
        prefilling = [req_index for req_index in self.admit() if self.random.random() < 0.3]
        req_indices = self.random.sample(range(MAX_REQS), MAX_REQS)
        for req_index in req_indices:
            if req_index not in prefilling:
                self.running[req_index].emitted += self.random.randint(1, WIDTH + 1)
                self.write(req_index, self.running[req_index])
        if self.random.random() < 0.15:
            self.covered["skipped step"] += 1
        else:
            self.compare(req_indices, prefilling)
        for req_index in req_indices:
            request = self.running[req_index]
            if request.emitted >= len(request.answer):
                del self.running[req_index]
                self.covered["place reused"] += 1
                if request.scope and request.answer:
                    self.tables.share(req_index)
                    self.answers.add(request.answer, request.scope)
        self.covered["ring wrapped"] = self.answers.written // RING.size

    def model_draft(self, request: ParityRequest, k: int) -> list[int]:
        right = request.answer[request.emitted :][: self.random.randint(0, k + 2)]
        return (right + self.random_tokens(k))[:k]

    def override_lengths(self, k: int) -> list[int]:
        return [self.random.choice([1, 4, 8, 99]) for _ in range(3)]

    def merge(self, k: int, override_lengths: Sequence[int]) -> torch.Tensor:
        return self.tables.merge(self.rows, self.models[:, :k], override_lengths, self.drafts)

    def compare(self, req_indices: list[int], prefilling: list[int]) -> None:
        k = self.random.choice([0, 1, 3, 3, 9, WIDTH])
        override_lengths = self.override_lengths(k)
        models = [self.model_draft(self.running[req_index], k) for req_index in req_indices]
        self.rows.copy_(torch.tensor(req_indices))
        self.models.copy_(torch.tensor([model + [-1] * (WIDTH + 1 - k) for model in models]))
        self.drafts.fill_(-1)
        records = self.merge(k, override_lengths)
        merged = self.drafts.tolist()  # This waits for the device, so the records have arrived.
        for req_index, model, tokens, row in zip(
            req_indices, models, merged, records.numpy(), strict=True
        ):
            draft = draft_of(row)
            request = self.running[req_index]
            if req_index in prefilling or not request.answer:
                self.covered["prefill"] += 1
                require_same((draft, tokens), (None, (model + [0] * WIDTH)[:WIDTH]))
                continue
            request.search.extend(request.answer[request.seen : request.emitted])
            request.seen = request.emitted
            expected = request.search.draft(model, WIDTH, override_lengths)
            require_same(comparable(draft), comparable(expected))
            require_same(row[:TOKENS].tolist(), rows_of([expected], WIDTH)[0, :TOKENS].tolist())
            real = [token * (token != PLACEHOLDER) for token in expected.tokens]
            require_same(tokens, (real + [0] * WIDTH)[:WIDTH])
            self.covered["placeholder"] += real != expected.tokens
            if expected.tail.length:
                way = "overrules" if expected.num_kept < k else "continues"
                self.covered[f"text {expected.tail.text} {way}"] += 1


def comparable(draft: Draft | None) -> object:
    if draft is None:
        return None
    matches = [(one.text, one.length, list(one.tokens)) for one in (draft.found, draft.tail)]
    return list(draft.model), draft.num_kept, matches


def require_same(kernel: object, reference: object) -> None:
    if kernel != reference:
        raise KernelMismatch(f"The kernel gave {kernel}, but the reference gave {reference}.")
