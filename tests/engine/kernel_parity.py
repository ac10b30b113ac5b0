"""Play seeded traffic through the kernels and through `Search`, and print what it covered.

Triton reads TRITON_INTERPRET as it is imported, so this runs in a process of its own. With a GPU
and without that variable, it runs the compiled kernels.
"""

import json
import random
import sys
from collections import Counter
from dataclasses import dataclass

import torch

from app.control.lookup.search import Search
from app.control.lookup.texts import Answers, SharedText
from app.engine.lookup.report import Report
from app.engine.lookup.tables import Arrival, Ring, Tables

PLACES, LENGTH, WIDTH, VOCABULARY = 3, 700, 12, 50
# Past the vocabulary, as an image's placeholder can be.
PLACEHOLDER = VOCABULARY
# So small that the ring wraps, and that scopes meet in its index.
RING = Ring(256, 128)
SCOPES = [0, 7, 7, 2**62, 2**62, 2**31 + 7]


@dataclass
class Request:
    prompt: list
    prediction: list
    answer: list
    scope: int
    emitted: int = 0
    # Tokens of the answer that `search` has taken in.
    seen: int = 0
    search: Search | None = None


class Traffic:
    def __init__(self, seed, device):
        self.random, self.device, self.covered = random.Random(seed), device, Counter()
        self.histories = torch.zeros(PLACES, LENGTH, dtype=torch.int32, device=device)
        self.lengths = torch.zeros(PLACES, dtype=torch.int32, device=device)
        self.tables = Tables(self.histories, self.lengths, VOCABULARY, WIDTH, RING)
        self.tables.warm_up()
        self.answers, self.stock = Answers(*RING), self.noise(28)
        self.running = {}

    def noise(self, count):
        return self.random.choices(range(self.random.choice([4, VOCABULARY])), k=count)

    def edited(self, tokens):
        tokens = list(tokens)
        for _ in range(self.random.randint(1, 3)):
            at = self.random.randrange(len(tokens) + 1)
            tokens[at : at + self.random.randint(0, 5)] = self.noise(self.random.randint(0, 3))
        return tokens

    def request(self):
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
        # A long one has been preempted, and comes back with more than a block of output.
        return Request(prompt, prediction, answer, scope, 280 * (kind == "long"))

    def write(self, place, request):
        tokens = request.prompt + request.answer[: request.emitted]
        self.histories[place, : len(tokens)] = torch.tensor(tokens)
        self.lengths[place] = len(tokens)

    def admit(self):
        arrivals = []
        for place in sorted(set(range(PLACES)) - set(self.running)):
            new = self.running[place] = self.request()
            shared = SharedText(self.answers, new.scope) if new.scope else None
            new.search = Search(new.prompt, new.prediction, shared)
            self.write(place, new)
            prompt = len(new.prompt)
            lengths = prompt, prompt + new.emitted, prompt + len(new.answer)
            arrivals.append(Arrival(place, *lengths, new.prediction, new.scope))
        if arrivals:
            self.tables.add(arrivals)
        return [new.place for new in arrivals]

    def step(self):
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

    def guess(self, request, depth):
        right = request.answer[request.emitted :][: self.random.randint(0, depth + 2)]
        return (right + self.noise(depth))[:depth]

    def compare(self, places, prefilling):
        depth = self.random.choice([0, 1, 3, 3, 9, WIDTH])
        overrules = [self.random.choice([1, 4, 8, 99]) for _ in range(3)]
        models = [self.guess(self.running[place], depth) for place in places]
        drafts = torch.full((PLACES, WIDTH), -1, device=self.device)
        padded = torch.tensor([[*model, -1] for model in models], device=self.device)
        rows = torch.tensor(places, device=self.device)
        records = self.tables.merge(rows, padded[:, :depth], overrules, drafts)
        merged = drafts.tolist()
        reported = Report(places, records.numpy().tobytes(), depth, WIDTH).drafts()
        for place, model, tokens in zip(places, models, merged, strict=True):
            request = self.running[place]
            if place in prefilling or not request.answer:
                self.covered["prefill"] += 1
                assert place not in reported
                assert tokens == (model + [0] * WIDTH)[:WIDTH]
                continue
            request.search.extend(request.answer[request.seen : request.emitted])
            request.seen = request.emitted
            expected = request.search.draft(model, WIDTH, overrules)
            assert plain(reported[place]) == plain(expected), (reported[place], expected)
            real = [token * (token != PLACEHOLDER) for token in expected.tokens]
            assert tokens == (real + [0] * WIDTH)[:WIDTH]
            self.covered["placeholder"] += real != expected.tokens
            if expected.tail.length:
                way = "overrules" if expected.own < depth else "continues"
                self.covered[f"text {expected.tail.text} {way}"] += 1


def plain(draft):
    matches = [(match.text, match.length, list(match.tokens)) for match in draft[1::2]]
    return list(draft.model), draft.own, matches


if __name__ == "__main__":
    seed, steps = map(int, sys.argv[1:])
    traffic = Traffic(seed, "cuda" if torch.cuda.is_available() else "cpu")
    for _ in range(steps):
        traffic.step()
    print(json.dumps(traffic.covered))
