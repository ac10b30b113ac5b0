"""Made-up engines for `draftgate tune`, whose speeds are known and take no time."""

import contextlib
import math
import random
from dataclasses import dataclass, field, replace

from fastapi import FastAPI, Request

from app.config.export import document_of
from app.measure.bench.results import LoadResult
from app.measure.client.arrivals import Arrivals
from app.measure.client.counters import Counters
from app.measure.client.endpoint import Endpoint
from app.measure.client.stream import Sample
from app.measure.launch.launcher import EngineFailed, Gateway
from tests.fast.toy import Toy, text_of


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
    # The share of the steps in which it has a draft.
    drafted: float = 1
    # What it adds to every step, even at K=0. None if it does not run there.
    idle: float | None = None

    def survival(self, tokens):
        return [self.drafted * self.acceptance**position for position in range(1, tokens + 1)]

    def speedup(self, tokens, level):
        cost = (1 + tokens * self.cost[level]) * (1 + (self.idle or 0))
        return (1 + sum(self.survival(tokens))) / cost


class World:
    def __init__(self, serve):
        self.drafters = {}
        self.noise, self.interrupt_at = 0.002, None
        # What the machine multiplies a step's time by, whenever a run begins.
        self.slowness = lambda: 1
        # An open loop's requests are refused once they have waited for this many seconds.
        self.patience = math.inf
        self.starts, self.loads, self.running = [], [], 0
        self.now = 0.0
        self._toy, self._random = Toy(), random.Random(0)
        self._endpoint = Endpoint(serve(self._app()))

    def _app(self):
        app = FastAPI()
        app.get("/ready")(lambda: {})

        @app.api_route("/admin/speculation", methods=["GET", "PUT"])
        async def speculation(request: Request):
            if request.method == "PUT":
                self._toy.tokens = (await request.json())["num_speculative_tokens"]
                self._toy.sources = ("lookup", "prediction") * self._looks_up()
            baseline = "k0_drafter_off" if self._drafting.idle is None else "k0_drafter_running"
            return {"choices": [0, 1], "max_speculative_tokens": 6, "baseline": baseline}

        app.mount("/", self._toy.app())
        return app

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
        self._toy.tokens = drafter.get("num_speculative_tokens", "auto" if self._drafting else 0)
        self._lookup = drafter.get("lookup")
        if self._looks_up():
            vars(self._toy).update(sources=("lookup", "prediction"), **self._drafting.lookup_faults)
        log.touch()
        self.running += 1
        try:
            assert self.running == 1
            yield Gateway(self._endpoint, "toy", "admin", log)
        finally:
            self.running -= 1

    def _looks_up(self):
        if self._toy.tokens == 0:
            return False
        if self._lookup is None:
            return self._toy.tokens == "auto"
        return self._lookup != "off"

    async def run_load(self, endpoint, load, count, pace):
        if len(self.loads) == self.interrupt_at:
            self.interrupt_at = None
            raise KeyboardInterrupt
        self.loads.append(bodies := load.bodies(count))
        level = 1 if isinstance(pace, Arrivals) else min(pace, 8)
        drafting, tokens = self._drafting or Drafting(0, {level: 0}), self._toy.tokens
        if tokens == "auto":
            tokens = max(range(7), key=lambda k: drafting.speedup(k, level))
        each = 0.05 * (1 + level / 8) / drafting.speedup(tokens, level)
        each /= drafting.lookup if self._looks_up() else 1
        each *= math.exp(self._random.gauss(0, self.noise)) * self.slowness()
        # An answer ends by itself after as many tokens as its prompt has characters.
        lengths = [
            min(body["max_tokens"], math.inf if body.get("ignore_eos") else len(text_of(body)))
            for body in bodies
        ]
        samples = [Sample(length, 0.001, each * (length - 1)) for length in lengths]
        survival = drafting.survival(tokens)
        length = (1 + sum(survival)) * max(1, drafting.lookup * self._looks_up())
        counters = Counters(
            accepted=100 * sum(survival),
            verified=100 * tokens * drafting.drafted,
            drafts=100 * drafting.drafted * bool(tokens),
            decode_tokens=100 * length,
            decode_steps=100,
            lookup_accepted=50 * length * self._looks_up(),
            accepted_by_position=tuple(100 * share for share in survival),
            verified_by_position=(100 * drafting.drafted,) * tokens,
        )
        seconds = each * sum(lengths) / level
        if isinstance(pace, Arrivals):
            samples = self._queued(samples, pace.times)
            seconds = max(sample.due_seconds + sample.seconds for sample in samples)
        self.now += seconds
        return LoadResult(seconds, samples, ["HTTP 429"] * (count - len(samples)), counters)

    def _queued(self, samples, times):
        """In an open loop, the engine answers one request at a time."""
        free, answered = 0, {}
        for due, number in sorted((due, number) for number, due in enumerate(times)):
            if (wait := max(0, free - due)) <= self.patience:
                sample = samples[number]
                free, first = due + wait + sample.seconds, wait + sample.first_token_seconds
                answered[number] = replace(sample, first_token_seconds=first, due_seconds=due)
        return [answered[number] for number in sorted(answered)]
