"""When each request is sent in an open loop, which does not wait for the server."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from ...errors import UsageError
from ...workloads import Prompt
from .spec import LoadSpec


@dataclass(frozen=True)
class Arrivals:
    # When each request is sent, in seconds from the start.
    times: Sequence[float]
    # In requests per second.
    rate: float
    # The factor by which recorded times are sped up. None at a fixed rate.
    speed: float | None = None

    @classmethod
    def at_rate(cls, load: LoadSpec, requests: int, rate: float, seed: int = 0) -> "Arrivals":
        """Poisson arrivals, as in `vllm bench serve`, with a mean rate of exactly `rate`."""
        chance = random.Random(seed)
        span = (requests - 1) / rate
        slots = [0, *sorted(chance.uniform(0, span) for _ in range(requests - 2)), span]
        # A conversation's turns are spread over the run, so that each has time for its answer.
        places: dict[int, float] = {}
        for turns in load.conversations(requests):
            phase = chance.random()
            places |= {number: (turn + phase) / len(turns) for turn, number in enumerate(turns)}
        times = dict(zip(sorted(places, key=places.__getitem__), slots, strict=False))
        return cls([times[number] for number in range(requests)], rate)

    @classmethod
    def recorded(cls, prompts: Sequence[Prompt], speed: float) -> "Arrivals":
        times = recorded_times(prompts)
        return cls([time / speed for time in times], speed * (len(times) - 1) / max(times), speed)


def recorded_times(prompts: Sequence[Prompt]) -> list[float]:
    """Return each arrival in seconds from the first."""
    times = [prompt.arrived_at or 0 for prompt in prompts]
    first = min(times)
    if first == max(times):
        raise UsageError(
            "The requests that were drawn all arrived at one time, so they have no rate. "
            "Raise --requests, or use --rate."
        )
    return [time - first for time in times]
