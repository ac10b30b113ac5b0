"""Play seeded traffic through the kernels and through `Search`, which is their reference."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ....control.lookup.draft import Draft
from ....control.lookup.search import Search
from ....control.lookup.texts import Answers, SharedText
from ...messages.lookup_report import Report
from .tables import Arrival, Ring, Tables

PLACES, LENGTH, WIDTH, VOCABULARY = 3, 700, 12, 50
# Past the vocabulary, as an image's placeholder can be.
PLACEHOLDER = VOCABULARY
# So small that the ring wraps, and that scopes meet in its index.
RING = Ring(256, 128)
SCOPES = [0, 7, 7, 2**62, 2**62, 2**31 + 7]


class Mismatch(Exception):
    pass


@dataclass
class Request:
    prompt: list[int]
    prediction: list[int]
    answer: list[int]
    scope: int
    search: Search
    emitted: int
    # Tokens of the answer that `search` has taken in.
    seen: int = 0


class Traffic:
    def __init__(self, seed: int, device: str) -> None:
        self.random = random.Random(seed)
        self.covered: Counter[str] = Counter()
        self.histories = torch.zeros(PLACES, LENGTH, dtype=torch.int32, device=device)
        self.lengths = torch.zeros(PLACES, dtype=torch.int32, device=device)
        # The inputs and the output of a step keep their addresses, as a graph needs.
        self.rows = torch.zeros(PLACES, dtype=torch.int64, device=device)
        self.models = torch.zeros(PLACES, WIDTH + 1, dtype=torch.int64, device=device)
        self.drafts = torch.zeros(PLACES, WIDTH, dtype=torch.int64, device=device)
        self.tables = Tables(self.histories, self.lengths, VOCABULARY, WIDTH, RING)
        self.tables.warm_up()
        self.answers, self.stock = Answers(*RING), self.noise(28)
        self.running: dict[int, Request] = {}

    def noise(self, count: int) -> list[int]:
        return self.random.choices(range(self.random.choice([4, VOCABULARY])), k=count)

    def edited(self, tokens: Sequence[int]) -> list[int]:
        tokens = list(tokens)
        for _ in range(self.random.randint(1, 3)):
            at = self.random.randrange(len(tokens) + 1)
            tokens[at : at + self.random.randint(0, 5)] = self.noise(self.random.randint(0, 3))
        return tokens

    def request(self) -> Request:
        kind = self.random.choice(["edit", "prediction", "long", "cycle", "stock", "stock"])
        prompt, prediction = self.noise(self.random.choice([1, 5, 60, 300])), []
        if kind == "edit":
            answer = self.edited(prompt[-50:] + self.noise(3))
            prompt[-self.random.randint(1, len(prompt))] = PLACEHOLDER
        elif kind == "cycle":
            answer = self.noise(self.random.randint(1, 5)) * 10
        elif kind == "stock":
            answer = self.edited(self.stock)
        else:
            answer = self.noise(50 if kind == "prediction" else 330)
            prediction = answer[:-50] + self.edited(answer[-50:])
        scope = self.random.choice(SCOPES)
        search = Search(prompt, prediction, SharedText(self.answers, scope) if scope else None)
        # A long one has been preempted, and comes back with more than a block of output.
        return Request(prompt, prediction, answer, scope, search, 280 * (kind == "long"))

    def write(self, place: int, request: Request) -> None:
        tokens = request.prompt + request.answer[: request.emitted]
        self.histories[place, : len(tokens)] = torch.tensor(tokens)
        self.lengths[place] = len(tokens)

    def admit(self) -> list[int]:
        arrivals = []
        for place in sorted(set(range(PLACES)) - set(self.running)):
            new = self.running[place] = self.request()
            self.write(place, new)
            prompt = len(new.prompt)
            lengths = prompt, prompt + new.emitted, prompt + len(new.answer)
            arrivals.append(Arrival(place, *lengths, new.prediction, new.scope))
        if arrivals:
            self.tables.add(arrivals)
        return [new.place for new in arrivals]

    def step(self) -> None:
        prefilling = [place for place in self.admit() if self.random.random() < 0.3]
        places = self.random.sample(range(PLACES), PLACES)
        for place in places:
            if place not in prefilling:
                self.running[place].emitted += self.random.randint(1, WIDTH + 1)
                self.write(place, self.running[place])
        if self.random.random() < 0.15:
            self.covered["skipped step"] += 1
        else:
            self.compare(places, prefilling)
        for place in places:
            request = self.running[place]
            if request.emitted >= len(request.answer):
                del self.running[place]
                self.covered["place reused"] += 1
                if request.scope and request.answer:
                    self.tables.share(place)
                    self.answers.add(request.answer, request.scope)
        self.covered["ring wrapped"] = self.answers.written // RING.size

    def guess(self, request: Request, depth: int) -> list[int]:
        right = request.answer[request.emitted :][: self.random.randint(0, depth + 2)]
        return (right + self.noise(depth))[:depth]

    def overrules(self, depth: int) -> list[int]:
        return [self.random.choice([1, 4, 8, 99]) for _ in range(3)]

    def merge(self, depth: int, overrules: Sequence[int]) -> torch.Tensor:
        return self.tables.merge(self.rows, self.models[:, :depth], overrules, self.drafts)

    def compare(self, places: list[int], prefilling: list[int]) -> None:
        depth = self.random.choice([0, 1, 3, 3, 9, WIDTH])
        overrules = self.overrules(depth)
        models = [self.guess(self.running[place], depth) for place in places]
        self.rows.copy_(torch.tensor(places))
        self.models.copy_(torch.tensor([model + [-1] * (WIDTH + 1 - depth) for model in models]))
        self.drafts.fill_(-1)
        records = self.merge(depth, overrules)
        merged = self.drafts.tolist()  # This waits for the device, so the records have arrived.
        reported = read_drafts(records, depth, WIDTH, len(places))
        for place, model, tokens, draft in zip(places, models, merged, reported, strict=True):
            request = self.running[place]
            if place in prefilling or not request.answer:
                self.covered["prefill"] += 1
                require_same((draft, tokens), (None, (model + [0] * WIDTH)[:WIDTH]))
                continue
            request.search.extend(request.answer[request.seen : request.emitted])
            request.seen = request.emitted
            expected = request.search.draft(model, WIDTH, overrules)
            require_same(plain(draft), plain(expected))
            real = [token * (token != PLACEHOLDER) for token in expected.tokens]
            require_same(tokens, (real + [0] * WIDTH)[:WIDTH])
            self.covered["placeholder"] += real != expected.tokens
            if expected.tail.length:
                way = "overrules" if expected.own < depth else "continues"
                self.covered[f"text {expected.tail.text} {way}"] += 1


def read_drafts(records: torch.Tensor, depth: int, width: int, rows: int) -> list[Draft | None]:
    names = [str(row) for row in range(rows)]
    drafts = Report(names, records.numpy().tobytes(), depth, width).drafts()
    return [drafts.get(name) for name in names]


def plain(draft: Draft | None) -> object:
    if draft is None:
        return None
    matches = [(one.text, one.length, list(one.tokens)) for one in (draft.found, draft.tail)]
    return list(draft.model), draft.own, matches


def require_same(kernel: object, reference: object) -> None:
    if kernel != reference:
        raise Mismatch(f"The kernel gave {kernel}, and its reference {reference}.")
