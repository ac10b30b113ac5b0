"""An engine that is only a model of step time and acceptance, driving the real policy."""

import math
import random
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from app.control import Choice, Steering, Step


@dataclass
class World:
    """What the policy has to find out. Any of it may be changed between two runs."""

    # From the batch size and K.
    seconds: Callable[[int, int], float]
    # From K: for each position, the share of the drafts that are accepted that far.
    survival: Callable[[int], Sequence[float]]
    batch: int = 1
    noise: float = 0.1
    # Steps in flight besides the one that runs: 1 under asynchronous scheduling.
    lag: int = 1
    # Whether a step's output comes before its drafts are made, as on a GPU.
    drafts_late: bool = False
    # Seconds and prompt tokens that a step has besides its decoding.
    disturbance: Callable[[random.Random], tuple[float, int]] = lambda _: (0, 0)
    # For a drafter that rests at K=0: its seconds for each token, and each request's length.
    drafter_token: float = 0
    length: int = 200

    def rate(self, tokens: int) -> float:
        return self.batch * (1 + sum(self.survival(tokens))) / self.seconds(self.batch, tokens)


@dataclass
class Outcome:
    # Tokens are counted as expected, so that luck in the drafts is not the policy's doing.
    tokens: float = 0
    seconds: float = 0
    policy_seconds: float = 0
    drafted: list[int] = field(default_factory=list)
    settled: list[int] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


class Simulator:
    def __init__(self, world: World, choices: Sequence[int], start: int, seed: int = 0) -> None:
        self.world = world
        self.steering = Steering(choices, start, world.drafter_token > 0, world.drafts_late)
        self._random = random.Random(seed)
        self._in_flight: deque[Choice] = deque()
        self._drafted, self._now, self._rested = start, 0.0, 0

    @property
    def batch(self) -> int:
        return self.world.batch

    def backlog(self) -> int:
        return self.batch * min(self._rested, self.world.length) if self.world.drafter_token else 0

    def tokens_left(self) -> float:
        return math.inf  # As where no request has a max_tokens.

    def audition_backlog(self) -> int:
        return min(self._rested, self.world.length)

    def run(self, steps: int) -> Outcome:
        outcome = Outcome()
        for _ in range(steps):
            started = time.perf_counter()
            while len(self._in_flight) <= self.world.lag:
                self._in_flight.append(self.steering.choose(self, self._now))
            outcome.policy_seconds += time.perf_counter() - started
            step = self._step(self._in_flight.popleft(), outcome)
            started = time.perf_counter()
            self.steering.observe(step, self._now)
            outcome.policy_seconds += time.perf_counter() - started
            outcome.settled.append(self.steering.tokens)
        return outcome

    def _step(self, choice: Choice, outcome: Outcome) -> Step:
        world, chance, verified = self.world, self._random, self._drafted
        survival = world.survival(verified)
        draws = [chance.random() for _ in range(world.batch)]
        accepted = [sum(draw < share for draw in draws) for share in survival]
        step = Step(world.batch, [world.batch] * verified, accepted)
        # Half of a step's cost goes with the K that it verifies, and half with the K it drafts.
        seconds = sum(world.seconds(world.batch, k) for k in (verified, choice.tokens)) / 2
        if world.drafts_late:
            seconds = world.seconds(world.batch, verified)
        if choice.audition:
            seconds += world.drafter_token * self.audition_backlog()
            step.guesses = [chance.random() < world.survival(1)[0] for _ in range(32)]
        elif choice.tokens:
            step.drafter_tokens = self.backlog()
            seconds += world.drafter_token * step.drafter_tokens
        self._rested = 0 if choice.tokens else self._rested + 1
        extra, step.prompt_tokens = world.disturbance(chance)
        self._now += (seconds + extra) * max(0.1, chance.gauss(1, world.noise))
        self._drafted = choice.tokens
        outcome.tokens += world.batch * (1 + sum(survival))
        outcome.seconds += seconds
        outcome.drafted.append(choice.tokens)
        return step
