"""`results.json`, format version 1: the state of a tuning run, and at its end the outcome."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, PlainSerializer

from ...config import Deployment
from ...config.export import document_of
from ...config.own_file import OwnFile
from ..verify.findings import Verification

VERSION = 1
BASELINE = "no drafter"
# The first part of a candidate's complexity.
NO_DRAFTER, NO_CHECKPOINT, MODEL_DRAFTER = range(3)

# 0 is no draft: a pinned K=0, or an engine with no drafter.
Tokens = int | Literal["auto"]
# A load: a concurrency, or in an open loop a value of --rate or --arrivals.
Level = float
Stage = Literal["baseline", "sweep", "confirm"]
Status = Literal["waiting", "unfit", "failed", "skipped", "swept", "rejected", "confirmed"]
# Stored as the contents of a deployment file, so with no default spelt out.
StoredDeployment = Annotated[Deployment, PlainSerializer(document_of)]


class TuneSettings(BaseModel):
    workload: str
    workload_sha256: str
    # The number of requests, by concurrency.
    requests: dict[int, int]
    # In their place, in an open loop: by rate, or with `arrivals` by speed factor.
    open_requests: dict[float, int] = {}
    arrivals: bool = False
    # Results with no seed are from a release that took the first prompts, and did not pair runs.
    seed: int | None = None
    in_order: bool = True
    # For `max_tokens` and `temperature`, None is each record's own.
    max_tokens: int | None
    repeats: int
    warm_up: int | None
    temperature: float | None
    chat: bool
    ignore_eos: bool
    objective: Literal["throughput", "latency"]
    latency_limit_ms: float | None
    first_token_limit_ms: float | None
    samples: int
    tie_margin: float
    show_prompts: bool

    @property
    def levels(self) -> Mapping[Level, int]:
        """The number of requests at each load."""
        return dict([*self.requests.items(), *self.open_requests.items()])

    @property
    def level_name(self) -> str:
        if self.open_requests:
            return "speed factor" if self.arrivals else "rate"
        return "concurrency"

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
    # The share of the runs in which the engine did not keep up with an open loop.
    behind_share: float = 0

    @property
    def keeps_up(self) -> bool:
        return self.behind_share < 0.5


class AtLevel(BaseModel):
    candidate: str
    stage: Stage
    tokens: Tokens
    # None in an open loop, which has the value of --rate or --arrivals, and the requests a second.
    concurrency: int | None
    pace: float | None = None
    rate: float | None = None

    @property
    def level(self) -> Level:
        return self.concurrency or self.pace or 0


class Run(AtLevel):
    """One pass over the requests of one load."""

    # The number of its round. In a round, some settings take turns at every load.
    repeat: int
    # Its place in `Results.starts`. None from a release that did not pair runs.
    start: int | None = None
    # Why the engine did not keep up with an open loop.
    behind: str | None = None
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
    # How often the command had been resumed. The machine may be another from one time to the next.
    resumption: int = 0
    # Whether K=0 on this engine does the same work as an engine with no drafter.
    k0_is_baseline: bool = False
    # The rounds that it finished.
    rounds: list[int] = []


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
    verified_tokens: Tokens | None = None
    # The lookup settings to measure it with if it leads, or else why the lookup is unsafe.
    lookup_to_try: dict[str, Any] = {}
    lookup_unsafe: str | None = None
    # For a candidate that the run added: the name of the planned one, without the lookup.
    adds_lookup_to: str | None = None

    @property
    def has_model(self) -> bool:
        return self.complexity[0] == MODEL_DRAFTER

    @property
    def steered(self) -> bool:
        return len(self.tokens) > 1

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
    # The requests in the whole workload, and how these were chosen from them.
    total: int | None = None
    sample: str | None = None
    # How many of their records have each field: of those that are sent, and of those overridden.
    from_records: dict[str, int] = {}
    overridden: dict[str, int] = {}


class Gain(BaseModel):
    """A ratio to the baseline, where more is better, with its 95% interval."""

    value: float
    low: float
    high: float


class Point(AtLevel):
    """The runs of one setting at one load, summed up."""

    # 0 for a point that was pruned. Its figures are predicted.
    repeats: int
    figures: Figures
    speedup: Gain
    within_limits: bool
    acceptance_rate: float | None
    tokens_per_step: float | None
    prefix_cache_hit_rate: float | None
    acceptance_by_position: list[float | None]
    # The share of the steps that verified a draft.
    drafted_share: float | None = None


class Recommendation(BaseModel):
    sentence: str
    # None if nothing met the limits.
    candidate: str | None
    tokens: Tokens | None = None
    speedup: Gain | None = None
    # Under a limit: the load at which it served the most.
    concurrency: int | None = None
    # In an open loop: the most requests a second that it held.
    rate: float | None = None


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
    # The written deployment opens no more than this did.
    own_file: OwnFile = OwnFile()
    candidates: list[Candidate]
    # What the operator's deployment says of the lookup.
    stated_lookup: dict[str, Any] = {}
    prompts: Prompts | None = None
    starts: list[Start] = []
    runs: list[Run] = []
    # These are filled in at the end.
    points: list[Point] = []
    # The speed with no draft in the last round / that in the first.
    drift: float | None = None
    recommendation: Recommendation | None = None

    @property
    def paired(self) -> bool:
        return self.settings.seed is not None

    def runs_of(self, candidate: str, stage: Stage, tokens: Tokens | None = None) -> list[Run]:
        return [
            run
            for run in self.counted_runs()
            if (run.candidate, run.stage) == (candidate, stage) and tokens in (None, run.tokens)
        ]

    def counted_runs(self) -> list[Run]:
        """Those of finished rounds: half a round cannot be compared with the rest of it later."""
        if not self.paired:
            return self.runs
        return [
            run
            for run in self.runs
            if run.start is not None and run.repeat in self.starts[run.start].rounds
        ]


def label(candidate: str, tokens: Tokens) -> str:
    return f"{candidate} at K={tokens}" if tokens else candidate
