"""`results.json`, format version 1: the state of a tuning run, and at its end the outcome."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, PlainSerializer

from ...config import Deployment
from ...config.export import document_of
from ..verify.findings import Verification

VERSION = 1
BASELINE = "no drafter"
# The first part of a candidate's complexity.
NO_DRAFTER, NO_CHECKPOINT, MODEL_DRAFTER = range(3)

# 0 stands for an engine with no drafter.
Tokens = int | Literal["auto"]
Stage = Literal["baseline", "sweep", "confirm"]
Status = Literal["waiting", "unfit", "failed", "skipped", "swept", "rejected", "confirmed"]
# Stored as the contents of a deployment file, so with no default spelt out.
StoredDeployment = Annotated[Deployment, PlainSerializer(document_of)]


class TuneSettings(BaseModel):
    workload: str
    workload_sha256: str
    # The number of requests, by concurrency.
    requests: dict[int, int]
    max_tokens: int
    repeats: int
    warm_up: int | None
    temperature: float
    chat: bool
    ignore_eos: bool
    objective: Literal["throughput", "latency"]
    latency_limit_ms: float | None
    first_token_limit_ms: float | None
    samples: int
    tie_margin: float
    show_prompts: bool

    @property
    def baseline_repeats(self) -> int:
        """In each baseline pass. There are two passes or more, so at least `repeats` in all."""
        return max(2, (self.repeats + 1) // 2)


class Figures(BaseModel):
    tokens_per_second: float
    token_ms: float
    token_ms_p95: float
    first_token_ms: float
    first_token_ms_p95: float
    # The share of the requests' time that passed before their first token.
    waiting_share: float


class Run(BaseModel):
    """One pass over the requests of one concurrency."""

    candidate: str
    stage: Stage
    tokens: Tokens
    concurrency: int
    repeat: int
    seconds: float
    output_tokens: int
    figures: Figures
    # The fields of `lab.client.counters.Counters`.
    counters: dict[str, float | tuple[float, ...]]


class Start(BaseModel):
    candidate: str
    stage: Stage
    seconds_to_ready: float
    verify_seconds: float = 0


class Omitted(BaseModel):
    """A value of K that was not measured."""

    tokens: Tokens
    reason: Literal["pruned", "out of time"]
    predicted: dict[int, Figures] = {}


class Candidate(BaseModel):
    name: str
    deployment: StoredDeployment
    # The values of K. If there is only one, the engine starts with it fixed.
    tokens: list[Tokens]
    # The kind of drafter and the number of options. Of two candidates that tie, the lower wins.
    complexity: tuple[int, int]
    status: Status = "waiting"
    reason: str | None = None
    omitted: list[Omitted] = []
    verification: Verification | None = None
    # The lookup settings to measure it with if it leads, or else why the lookup is unsafe.
    lookup_to_try: dict[str, Any] = {}
    lookup_unsafe: str | None = None
    # For a candidate that the run added: the name of the planned one, without the lookup.
    adds_lookup_to: str | None = None

    @property
    def has_model(self) -> bool:
        return self.complexity[0] == MODEL_DRAFTER

    @property
    def looks_up(self) -> bool:
        return self.deployment.drafter.asks_for_lookup

    @property
    def competes(self) -> bool:
        """It was measured, and has not failed since."""
        return self.status in ("swept", "confirmed")


class Prompts(BaseModel):
    """The prompts' places in the workload, never their text."""

    used: list[str]
    too_long: list[str]
    # The length of each one's answer, which every setting is held to.
    output_tokens: list[int]


class Gain(BaseModel):
    """A ratio to the baseline, where more is better, with its 95% interval."""

    value: float
    low: float
    high: float


class Point(BaseModel):
    """The runs of one setting at one concurrency, summed up."""

    candidate: str
    stage: Stage
    tokens: Tokens
    concurrency: int
    # 0 for a point that was pruned. Its figures are predicted.
    repeats: int
    figures: Figures
    speedup: Gain
    within_limits: bool
    acceptance_rate: float | None
    tokens_per_step: float | None
    prefix_cache_hit_rate: float | None
    acceptance_by_position: list[float | None]


class Recommendation(BaseModel):
    sentence: str
    # None if nothing met the limits.
    candidate: str | None
    tokens: Tokens | None = None
    speedup: Gain | None = None
    # Under a limit: the load at which it served the most.
    concurrency: int | None = None


class Results(BaseModel):
    version: Literal[1] = 1
    began: str
    # The time spent tuning, summed over resumptions.
    seconds: float = 0
    hardware: dict[str, Any]
    versions: dict[str, str]
    settings: TuneSettings
    baseline: StoredDeployment
    # The names of the engine options that hold a secret, and so are in no file.
    withheld: list[str]
    candidates: list[Candidate]
    # What the operator's deployment says of the lookup.
    stated_lookup: dict[str, Any] = {}
    prompts: Prompts | None = None
    starts: list[Start] = []
    runs: list[Run] = []
    # These are filled in at the end.
    points: list[Point] = []
    # The baseline's last pass / its first, on the objective.
    drift: float | None = None
    recommendation: Recommendation | None = None

    def runs_of(self, candidate: str, stage: Stage, tokens: Tokens | None = None) -> list[Run]:
        return [
            run
            for run in self.runs
            if (run.candidate, run.stage) == (candidate, stage) and tokens in (None, run.tokens)
        ]

    def rounds(self, candidate: str, stage: Stage, tokens: Tokens) -> list[dict[int, Figures]]:
        """The repeats that have run at every concurrency."""
        repeats: dict[int, dict[int, Figures]] = {}
        for run in self.runs_of(candidate, stage, tokens):
            repeats.setdefault(run.repeat, {})[run.concurrency] = run.figures
        return [one for one in repeats.values() if len(one) == len(self.settings.requests)]


def label(candidate: str, tokens: Tokens) -> str:
    return f"{candidate} at K={tokens}" if tokens else candidate
