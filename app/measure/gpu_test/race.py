"""Measure the gateway against `vllm serve` with the same drafter. The two take turns."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from secrets import token_hex

from ...workloads import Prompt
from ..bench.results import LoadResult
from ..client.load import run_load
from ..client.spec import LoadSpec
from ..intervals import mean_ratio
from ..launch.launcher import Gateway
from ..verify.cases import with_prediction
from .report import StageResult, Verdict

logger = logging.getLogger(__name__)

# Under load the two servers are about equally fast, so only a ratio below this is a fault.
MIN_RATIO = 0.8


@dataclass(frozen=True)
class SpeedRatio:
    """The result at one concurrency. The ratio is a geometric mean, with its 95% interval."""

    concurrency: int
    ratio: float
    low: float
    high: float
    # Tokens per second, in each turn.
    draftgate: Sequence[float]
    vllm_serve: Sequence[float]
    # Whether each request had its own answer as its prediction.
    prediction: bool

    @classmethod
    def of(
        cls, concurrency: int, gateway: Sequence[float], stock: Sequence[float], prediction: bool
    ) -> "SpeedRatio":
        ratio, low, high = mean_ratio([a / b for a, b in zip(gateway, stock, strict=True)])
        return cls(concurrency, ratio, low, high, gateway, stock, prediction)

    def __str__(self) -> str:
        load = f"at concurrency {self.concurrency}{' with a prediction' * self.prediction}"
        return f"{self.ratio:.2f} ({self.low:.2f} to {self.high:.2f}) {load}"


@dataclass(frozen=True)
class Race:
    concurrencies: Sequence[int]
    turns: int
    max_tokens: int
    # With (False, True), each turn is repeated with the gateway's own answers as the predictions.
    predictions: Sequence[bool] = (False,)

    async def run(
        self, gateway: Gateway, stock: Gateway, prompts: Sequence[Prompt]
    ) -> list[SpeedRatio]:
        """It needs a prompt for each request of every turn, and of one more turn to warm up."""
        ratios = []
        for n in self.concurrencies:
            ours, theirs = defaultdict(list), defaultdict(list)
            for turn in range(self.turns + 1):
                logger.info("Racing at concurrency %d, turn %d of %d.", n, turn, self.turns)
                wave = prompts[turn * n : (turn + 1) * n]
                for predicted in self.predictions:
                    own, other = await self._turn(gateway, stock, wave, turn)
                    if turn:  # Turn 0 only warms both servers up.
                        ours[predicted].append(own.tokens_per_second)
                        theirs[predicted].append(other.tokens_per_second)
                    wave = list(map(with_prediction, wave, (one.text for one in own.samples)))
            ratios += [SpeedRatio.of(n, ours[each], theirs[each], each) for each in ours]
        return ratios

    async def _turn(
        self, gateway: Gateway, stock: Gateway, wave: Sequence[Prompt], turn: int
    ) -> list[LoadResult]:
        """Each server goes first in every other turn. The gateway's result is returned first."""
        runs, order = [], -1 if turn % 2 else 1
        for server in (gateway, stock)[::order]:
            # The salt is new, because the prefix cache has these prompts from earlier stages.
            load = LoadSpec(server.model, wave, self.max_tokens, salt=token_hex(8))
            runs.append(await run_load(server.endpoint, load, len(wave), len(wave)))
            if failures := runs[-1].failures:
                raise server.failed(f"A request failed: {failures[0]}.")
        return runs[::order]


def race_result(ratios: Sequence[SpeedRatio], k: int) -> StageResult:
    message = f"Speed relative to `vllm serve` at K={k}: {'; '.join(map(str, ratios))}."
    verdict: Verdict = "passes"
    if any(ratio.high < MIN_RATIO for ratio in ratios):
        verdict, message = "fails", f"{message} It should be at least {MIN_RATIO}."
    elif any(ratio.low < MIN_RATIO for ratio in ratios):
        hint = f"It may be under {MIN_RATIO}. Raise --turns, or use a quiet machine."
        verdict, message = "inconclusive", f"{message} {hint}"
    return StageResult(verdict, message, {"heats": [asdict(ratio) for ratio in ratios]})
