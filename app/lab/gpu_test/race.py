"""The gateway on `auto` against `vllm serve` with the same drafter. They take turns."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from secrets import token_hex

from ..client.context_filter import fitting
from ..client.load import Load, run_load
from ..intervals import mean_ratio
from ..launch.launcher import Gateway
from ..workloads import Prompt
from .report import Result, Verdict
from .servers import Servers

logger = logging.getLogger(__name__)

# Under load the two are about level, so only a loss beyond this is taken for a fault.
MIN_RATIO = 0.8


@dataclass(frozen=True)
class Course:
    concurrencies: Sequence[int]
    turns: int
    max_tokens: int


@dataclass(frozen=True)
class Heat:
    """One concurrency. The ratio is a geometric mean, with Student's 95% interval."""

    concurrency: int
    ratio: float
    low: float
    high: float
    # Tokens a second, in each turn.
    draftgate: Sequence[float]
    vllm_serve: Sequence[float]

    @classmethod
    def of(cls, concurrency: int, ours: Sequence[float], theirs: Sequence[float]) -> "Heat":
        ratio, low, high = mean_ratio([a / b for a, b in zip(ours, theirs, strict=True)])
        return cls(concurrency, ratio, low, high, ours, theirs)

    def __str__(self) -> str:
        return (
            f"{self.ratio:.2f} ({self.low:.2f} to {self.high:.2f}) with {self.concurrency} at once"
        )


async def race(servers: Servers, prompts: Sequence[Prompt], course: Course) -> Result:
    ours = await servers.on_auto()
    count = (course.turns + 1) * max(course.concurrencies)
    fitted = await fitting(ours.endpoint, ours.model, prompts, count, course.max_tokens, chat=True)
    async with servers.rival() as theirs:
        heats = [await _heat(ours, theirs, fitted.prompts, n, course) for n in course.concurrencies]
    return judge(heats, servers.tokens)


def judge(heats: Sequence[Heat], tokens: int) -> Result:
    message = f"Speed over that of `vllm serve` at K={tokens}: {'; '.join(map(str, heats))}."
    verdict: Verdict = "passes"
    if any(heat.high < MIN_RATIO for heat in heats):
        verdict, message = "fails", f"{message} It should be at least {MIN_RATIO}."
    elif any(heat.low < MIN_RATIO for heat in heats):
        doubt = f"It may be under {MIN_RATIO}. Raise --turns, or use a quiet machine."
        verdict, message = "inconclusive", f"{message} {doubt}"
    return Result(verdict, message, {"heats": [asdict(heat) for heat in heats]})


async def _heat(
    ours: Gateway, theirs: Gateway, prompts: Sequence[Prompt], concurrency: int, course: Course
) -> Heat:
    speeds: tuple[list[float], list[float]] = [], []
    for turn in range(course.turns + 1):  # The first only warms both up.
        logger.info("Racing, %d at once, turn %d of %d.", concurrency, turn, course.turns)
        wave = [prompts[(turn * concurrency + n) % len(prompts)] for n in range(concurrency)]
        sides = list(zip((ours, theirs), speeds, strict=True))
        for server, measured in reversed(sides) if turn % 2 else sides:
            measured.append(await _speed(server, wave, course.max_tokens))
    return Heat.of(concurrency, speeds[0][1:], speeds[1][1:])


async def _speed(server: Gateway, wave: Sequence[Prompt], max_tokens: int) -> float:
    # With a new salt, since the gateway's prefix cache has these prompts from earlier stages.
    load = Load.of(server.model, wave, max_tokens, salt=token_hex(8))
    run = await run_load(server.endpoint, load, len(wave), len(wave))
    if run.failures:
        raise server.failed(f"A request failed: {run.failures[0]}.")
    return run.tokens_per_second
