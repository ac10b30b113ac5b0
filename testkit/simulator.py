"""An engine that is only a model of step time and acceptance, driving the real policy."""

import math
import random
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from app.cpu.policy.drafter_prefill import SkippingStep
from app.cpu.policy.skipping import SkippingPolicy
from app.cpu.policy.steering import CpuSteering
from app.speculation.policy import Steering, Step
from app.speculation.policy.policy import Policy
from app.speculation.policy.steering import PolicyFactory


@dataclass
class World:
    """What the policy has to find out. Any of it may be changed between two runs."""

    # A step's time, from the batch size and K.
    seconds: Callable[[int, int], float]
    # Given K, the share of the drafts that are accepted as far as each position.
    survival: Callable[[int], Sequence[float]]
    batch: int = 1
    context: int = 1000
    noise: float = 0.1
    # How many steps are scheduled ahead of the one that runs. It is 1 under async scheduling.
    steps_ahead: int = 1
    # Whether a step's output comes before its drafts are made, as on a GPU.
    drafts_late: bool = False
    # Seconds and prompt tokens that a step has besides its decoding.
    disturbance: Callable[[random.Random], tuple[float, int]] = lambda _: (0, 0)
    # Above 0, the drafter is skipped at K=0, and a backfill takes this long for each token.
    drafter_token_seconds: float = 0
    request_length: int = 200

    def throughput(self, k: int) -> float:
        return self.batch * (1 + sum(self.survival(k))) / self.seconds(self.batch, k)


@dataclass
class SimulatedRun:
    # The expected number, so that luck in the drafts is not credited to the policy.
    tokens: float = 0
    seconds: float = 0
    policy_seconds: float = 0
    # For each step: the K that it drafted, and the K that the policy then held to be the best.
    drafted: list[int] = field(default_factory=list)
    settled: list[int] = field(default_factory=list)

    @property
    def throughput(self) -> float:
        return self.tokens / self.seconds


class SimulatedController(Protocol):
    """The part of `Steering` that the simulator calls."""

    @property
    def num_spec_tokens(self) -> int: ...

    def choose(self, batch: int, now: float) -> int: ...

    def observe(self, step: Step, now: float) -> object: ...


class SimulatedDrafter:
    """A `SkippedDrafter`."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.skipped_steps = 0
        self.shadow_draft_requested = False

    def backfill_tokens(self) -> int:
        world = self._world
        return world.batch * self.shadow_draft_tokens() if world.drafter_token_seconds else 0

    def mean_remaining_tokens(self) -> float:
        return math.inf  # No request has a `max_tokens`.

    def shadow_draft_tokens(self) -> int:
        return min(self.skipped_steps, self._world.request_length)

    def request_shadow_draft(self) -> None:
        self.shadow_draft_requested = True


class EngineSimulator:
    def __init__(self, world: World, k_values: Sequence[int], start: int, seed: int = 0) -> None:
        self.world = world
        self._drafter = SimulatedDrafter(world)
        make_policy: PolicyFactory = Policy
        if world.drafter_token_seconds:
            make_policy = partial(SkippingPolicy, self._drafter)
        steering_class = Steering if world.drafts_late else CpuSteering
        self.steering = steering_class(k_values, start, make_policy)
        self._random = random.Random(seed)
        # For each step: its K, and whether it makes a shadow draft.
        self._in_flight: deque[tuple[int, bool]] = deque()
        self._last_k, self._now = start, 0.0

    def run(self, num_steps: int, controller: SimulatedController | None = None) -> SimulatedRun:
        """A `controller` takes the place of `steering`, to compare another policy with it."""
        run, controller = SimulatedRun(), controller or self.steering
        for _ in range(num_steps):
            started = time.perf_counter()
            while len(self._in_flight) <= self.world.steps_ahead:
                self._drafter.shadow_draft_requested = False
                self.steering.set_context(self.world.context)
                k = controller.choose(self.world.batch, self._now)
                self._in_flight.append((k, self._drafter.shadow_draft_requested))
            run.policy_seconds += time.perf_counter() - started
            step = self._step(*self._in_flight.popleft(), run)
            started = time.perf_counter()
            controller.observe(step, self._now)
            run.policy_seconds += time.perf_counter() - started
            run.settled.append(controller.num_spec_tokens)
        return run

    def _step(self, k: int, shadow_draft: bool, run: SimulatedRun) -> SkippingStep:
        world, drafter, chance, verified_k = self.world, self._drafter, self._random, self._last_k
        survival = world.survival(verified_k)
        draws = [chance.random() for _ in range(world.batch)]
        accepted = [sum(draw < share for draw in draws) for share in survival]
        step = SkippingStep(world.batch, [world.batch] * verified_k, accepted)
        # Half of a step's cost goes with the K that it verifies, and half with the K it drafts.
        seconds = sum(world.seconds(world.batch, one) for one in (verified_k, k)) / 2
        if world.drafts_late:
            seconds = world.seconds(world.batch, verified_k)
        if shadow_draft:
            seconds += world.drafter_token_seconds * drafter.shadow_draft_tokens()
            step.shadow_hits = [chance.random() < world.survival(1)[0] for _ in range(32)]
        elif k:
            step.drafter_tokens = drafter.backfill_tokens()
            seconds += world.drafter_token_seconds * step.drafter_tokens
        drafter.skipped_steps = 0 if k else drafter.skipped_steps + 1
        extra, step.prompt_tokens = world.disturbance(chance)
        self._now += (seconds + extra) * max(0.1, chance.gauss(1, world.noise))
        self._last_k = k
        run.tokens += world.batch * (1 + sum(survival))
        run.seconds += seconds
        run.drafted.append(k)
        return step
