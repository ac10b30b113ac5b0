"""The gateway on `auto` against `vllm serve` with the same drafter. The two take turns."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from secrets import token_hex

from ...workloads import Prompt
from ..bench.results import LoadResult
from ..client.context_filter import fitting
from ..client.load import run_load
from ..client.spec import LoadSpec
from ..intervals import mean_ratio
from ..launch.launcher import Gateway
from .report import StageResult, Verdict
from .servers import StageServers

logger = logging.getLogger(__name__)

# Under load the two servers are about level, so only a ratio under this counts as a fault.
MIN_RATIO = 0.8


@dataclass(frozen=True)
class RaceSettings:
    concurrencies: Sequence[int]
    turns: int
    max_tokens: int


@dataclass(frozen=True)
class SpeedRatio:
    """At one concurrency. The ratio is a geometric mean, with Student's 95% interval."""

    concurrency: int
    ratio: float
    low: float
    high: float
    # Tokens a second, in each turn.
    draftgate: Sequence[float]
    vllm_serve: Sequence[float]
    # Whether each request had its own answer as its prediction.
    prediction: bool = False

    @classmethod
    def of(
        cls,
        concurrency: int,
        gateway: Sequence[float],
        stock: Sequence[float],
        prediction: bool = False,
    ) -> "SpeedRatio":
        ratio, low, high = mean_ratio([a / b for a, b in zip(gateway, stock, strict=True)])
        return cls(concurrency, ratio, low, high, gateway, stock, prediction)

    def __str__(self) -> str:
        load = f"with {self.concurrency} at once{' and a prediction' * self.prediction}"
        return f"{self.ratio:.2f} ({self.low:.2f} to {self.high:.2f}) {load}"


async def race(
    servers: StageServers, prompts: Sequence[Prompt], settings: RaceSettings
) -> StageResult:
    gateway = await servers.on_auto()
    count = (settings.turns + 1) * max(settings.concurrencies)
    fitted = await fitting(
        gateway.endpoint, gateway.model, prompts, count, settings.max_tokens, chat=True
    )
    async with servers.stock_vllm() as stock:
        ratios = [
            await _speed_ratio(gateway, stock, fitted.prompts, n, settings)
            for n in settings.concurrencies
        ]
    return race_result(ratios, servers.tokens)


def race_result(ratios: Sequence[SpeedRatio], tokens: int) -> StageResult:
    message = f"Speed over that of `vllm serve` at K={tokens}: {'; '.join(map(str, ratios))}."
    verdict: Verdict = "passes"
    if any(ratio.high < MIN_RATIO for ratio in ratios):
        verdict, message = "fails", f"{message} It should be at least {MIN_RATIO}."
    elif any(ratio.low < MIN_RATIO for ratio in ratios):
        hint = f"It may be under {MIN_RATIO}. Raise --turns, or use a quiet machine."
        verdict, message = "inconclusive", f"{message} {hint}"
    return StageResult(verdict, message, {"heats": [asdict(ratio) for ratio in ratios]})


async def _speed_ratio(
    gateway: Gateway,
    stock: Gateway,
    prompts: Sequence[Prompt],
    concurrency: int,
    settings: RaceSettings,
) -> SpeedRatio:
    speeds: tuple[list[float], list[float]] = [], []
    for turn in range(settings.turns + 1):  # Turn 0 only warms both servers up.
        logger.info("Racing at concurrency %d, turn %d of %d.", concurrency, turn, settings.turns)
        wave = [prompts[(turn * concurrency + n) % len(prompts)] for n in range(concurrency)]
        order = list(zip((gateway, stock), speeds, strict=True))
        for server, measured in reversed(order) if turn % 2 else order:
            measured.append((await run_wave(server, wave, settings.max_tokens)).tokens_per_second)
    return SpeedRatio.of(concurrency, speeds[0][1:], speeds[1][1:])


async def run_wave(server: Gateway, wave: Sequence[Prompt], max_tokens: int) -> LoadResult:
    # With a new salt, since the gateway's prefix cache has these prompts from earlier stages.
    load = LoadSpec(server.model, wave, max_tokens, salt=token_hex(8))
    run = await run_load(server.endpoint, load, len(wave), len(wave))
    if run.failures:
        raise server.failed(f"A request failed: {run.failures[0]}.")
    return run
