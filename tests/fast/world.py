"""Made-up engines for `draftgate tune`, whose speeds are known and take no time."""

import contextlib
import math
import random
from dataclasses import dataclass, field

from app.config.export import document_of
from app.lab.bench.results import LoadResult
from app.lab.client.counters import Counters
from app.lab.client.endpoint import Endpoint
from app.lab.client.stream import Sample
from app.lab.launch.launcher import EngineFailed, Gateway
from tests.fast.toy import Toy


@dataclass
class Drafting:
    acceptance: float
    # What a draft token adds to a step, at each concurrency.
    cost: dict
    faults: dict = field(default_factory=dict)
    # In which of its starts it fails, from 1. Those with the lookup are counted apart.
    crashes: int = 0
    # What the lookup multiplies its speed by, and the faults that it has only with the lookup.
    lookup: float = 0.9
    lookup_faults: dict = field(default_factory=dict)

    def survival(self, tokens):
        return [self.acceptance**position for position in range(1, tokens + 1)]

    def speedup(self, tokens, level):
        return (1 + sum(self.survival(tokens))) / (1 + tokens * self.cost[level])


class World:
    def __init__(self, serve):
        self.drafters = {}
        self.noise, self.slowing, self.interrupt_at = 0.002, 0, None
        self.starts, self.loads, self.running = [], [], 0
        self.now = 0.0
        self._toy, self._random = Toy(), random.Random(0)
        self._url = serve(self._toy.app())

    @contextlib.asynccontextmanager
    async def serving(self, deployment, log, admin):
        document = document_of(deployment)
        drafter = document["drafter"]
        self.starts.append((document, admin))
        self.now += 60
        self._drafting = self.drafters.get(drafter["method"])
        count = sum(
            all(one["drafter"].get(key) == drafter.get(key) for key in ("method", "lookup"))
            for one, _ in self.starts
        )
        if self._drafting and self._drafting.crashes == count:
            raise EngineFailed("The engine ended <b>early</b>.")
        faults = self._drafting.faults if self._drafting else {"drafts": False}
        vars(self._toy).update(vars(Toy(len(self.starts), **faults)))
        self._toy.tokens = drafter.get("num_speculative_tokens", 0)
        self._lookup = drafter.get("lookup")
        if self._looks_up():
            vars(self._toy).update(sources=("lookup", "prediction"), **self._drafting.lookup_faults)
        log.touch()
        self.running += 1
        try:
            assert self.running == 1
            yield Gateway(Endpoint(self._url), "toy", "admin", log)
        finally:
            self.running -= 1

    def _looks_up(self):
        if self._lookup is None:
            return self._drafting is not None and self._toy.tokens in ("auto", 0)
        return self._lookup != "off"

    async def run_load(self, endpoint, load, count, level):
        if len(self.loads) == self.interrupt_at:
            self.interrupt_at = None
            raise KeyboardInterrupt
        self.loads.append(bodies := load.bodies(count))
        drafting, tokens = self._drafting or Drafting(0, {level: 0}), self._toy.tokens
        if tokens == "auto":
            tokens = max(range(7), key=lambda k: drafting.speedup(k, level))
        each = 0.05 * (1 + level / 8) / drafting.speedup(tokens, level)
        each /= drafting.lookup if self._looks_up() else 1
        each *= math.exp(self._random.gauss(0, self.noise)) * (1 + self.slowing * len(self.starts))
        # An answer ends by itself after as many tokens as its prompt has characters.
        lengths = [
            body["max_tokens"] if body.get("ignore_eos") else len(body["messages"][0]["content"])
            for body in bodies
        ]
        samples = [Sample(length, 0.001, each * (length - 1)) for length in lengths]
        survival = drafting.survival(tokens)
        counters = Counters(
            accepted=100 * sum(survival),
            verified=100 * tokens,
            decode_tokens=100 * (1 + sum(survival)),
            decode_steps=100,
            lookup_accepted=50 * (1 + sum(survival)) * self._looks_up(),
            accepted_by_position=tuple(100 * share for share in survival),
            verified_by_position=(100,) * tokens,
        )
        seconds = each * sum(lengths) / level
        self.now += seconds
        return LoadResult(seconds, samples, [], counters)
