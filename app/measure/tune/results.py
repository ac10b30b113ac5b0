"""`results.json`, format version 1: the state of a tuning run, and at its end the outcome."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, PlainSerializer

from ...config import Deployment
from ...config.export import document_of, with_drafter
from ...config.own_file import OwnFile
from ..client.counters import Counters
from ..verify.findings import Verification

VERSION = 1
# The baseline's name in results.json and results.csv. `label` gives the name that people read.
BASELINE = "no drafter"
OWN = "your deployment"
# The kinds of drafter, from the simplest. This is the first part of a candidate's complexity.
NO_DRAFTER, NO_CHECKPOINT, MODEL_DRAFTER = range(3)

# 0 means that nothing is drafted, because K is pinned to 0 or because the engine has no drafter.
K = int | Literal["auto"]
# A level of load is a concurrency or, in an open loop, a value of --rate or --arrivals.
Level = float
# A sweep tries a candidate's values of K. A confirmation starts the winner afresh to verify it.
Stage = Literal["baseline", "sweep", "confirm"]
Status = Literal["waiting", "unfit", "failed", "skipped", "swept", "rejected", "confirmed"]
# A deployment is stored as the contents of its file, so no default is spelt out.
StoredDeployment = Annotated[Deployment, PlainSerializer(document_of)]


class Setting(NamedTuple):
    candidate: str
    stage: Stage
    tokens: K


BASELINE_SETTING = Setting(BASELINE, "baseline", 0)


class TuneSettings(BaseModel):
    workload: str
    workload_sha256: str
    # The number of requests, by concurrency.
    requests: dict[int, int]
    # An open loop has these instead: by rate, or by speed factor if `arrivals` is set.
    open_requests: dict[float, int] = {}
    arrivals: bool = False
    seed: int | None = None
    in_order: bool = True
    # `--key-name`, and `--since` as it was given and as Unix time.
    key_names: list[str] = []
    since: str | None = None
    since_time: float | None = None
    # For `max_tokens` and `temperature`, None means that each record's own value is used.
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
        """The number of requests at each level."""
        return dict([*self.requests.items(), *self.open_requests.items()])

    @property
    def level_name(self) -> str:
        if self.open_requests:
            return "speed factor" if self.arrivals else "rate"
        return "concurrency"

    @property
    def baseline_repeats(self) -> int:
        """The rounds on each start of the baseline. Two starts give at least `repeats`."""
        return max(2, (self.repeats + 1) // 2)


class Figures(BaseModel):
    tokens_per_second: float
    # TPOT, and then TTFT. Each has its median and its 95th percentile.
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
    tokens: K
    # An open loop has no concurrency. It has the value of --rate or --arrivals as its `pace`, and
    # the requests per second that this amounts to as its `rate`.
    concurrency: int | None
    pace: float | None = None
    rate: float | None = None

    @property
    def setting(self) -> Setting:
        return Setting(self.candidate, self.stage, self.tokens)

    @property
    def level(self) -> Level:
        return self.concurrency or self.pace or 0


class Run(AtLevel):
    """One setting's answers to the requests of one level."""

    # The number of its round, and the index of its engine in `Results.starts`.
    repeat: int
    start: int | None = None
    # Why the engine did not keep up with an open loop.
    behind: str | None = None
    seconds: float
    output_tokens: int
    figures: Figures
    counters: Counters
    # By `key NAME` and `kind NAME`: the TPOT of those requests, divided by the run's median.
    relative_tpot: dict[str, float] = {}


class Start(BaseModel):
    """One start of an engine."""

    candidate: str
    stage: Stage
    seconds_to_ready: float
    verify_seconds: float = 0
    # How often the command had been resumed. Each time, it may be on a different machine.
    resumption: int = 0
    # Whether K=0 on this engine does the same work as the baseline.
    k0_is_baseline: bool = False
    # The rounds that it finished.
    rounds: list[int] = []


class Omitted(BaseModel):
    """A value of K that was not measured."""

    tokens: K
    reason: Literal["pruned", "out of time"]
    predicted: dict[int, Figures] = {}


class Candidate(BaseModel):
    name: str
    deployment: StoredDeployment
    # The values of K. If there is only one, the engine starts with it fixed.
    tokens: list[K]
    # The kind of drafter and the number of options. Of two candidates that tie, the lower wins.
    complexity: tuple[int, int]
    status: Status = "waiting"
    reason: str | None = None
    omitted: list[Omitted] = []
    verification: Verification | None = None
    verified_tokens: K | None = None
    # If it leads, it is measured again with these lookup settings, unless the lookup is unsafe.
    lookup_to_try: dict[str, Any] = {}
    lookup_unsafe: str | None = None
    # The candidate that is added for that has the name of the one without the lookup here.
    adds_lookup_to: str | None = None
    # The user's own deployment is measured as it stands, with the lookup if that is on by default.
    is_own: bool = False
    lookup_by_default: bool = False
    # Whether the budget ended its sweep early. The sweep goes on when the command is run again.
    was_cut: bool = False

    def served(self, k: K) -> Deployment:
        return self.deployment if self.is_own else with_k(self.deployment, k)

    @property
    def is_in_play(self) -> bool:
        return self.status not in ("unfit", "failed", "rejected")

    @property
    def is_unfinished(self) -> bool:
        return self.status in ("waiting", "skipped") or (self.was_cut and self.is_in_play)

    @property
    def has_model(self) -> bool:
        return self.complexity[0] == MODEL_DRAFTER

    @property
    def steered(self) -> bool:
        """Whether its values of K share one engine, on which the admin route moves K."""
        return len(self.tokens) > 1 or "auto" in self.tokens

    @property
    def looks_up(self) -> bool:
        return self.deployment.drafter.asks_for_lookup or self.lookup_by_default

    @property
    def competes(self) -> bool:
        """Whether it was measured, and has not failed since."""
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
    # For each field, in how many records it was sent as it is, and in how many a flag replaced it.
    from_records: dict[str, int] = {}
    overridden: dict[str, int] = {}
    # By `key NAME` and `kind NAME`: the requests in the workload, and those in the sample.
    groups: dict[str, int] = {}
    sampled_groups: dict[str, int] = {}


class Gain(BaseModel):
    """A ratio to the baseline, where more is better, with its 95% interval."""

    value: float
    # These are None with too few runs.
    low: float | None
    high: float | None


class GroupRow(BaseModel):
    """How the recommendation serves one key's requests, or one kind of request."""

    by: str
    name: str
    # Its share of the workload, and its requests in the sample.
    share: float
    requests: int
    # Its decode speed against the baseline, and against the user's own deployment.
    speedup: float | None
    against_own: float | None


class Point(AtLevel):
    """The runs of one setting at one level, summed up."""

    # A point that was pruned has no repeats, and its figures are predicted.
    repeats: int
    figures: Figures
    speedup: Gain
    within_limits: bool
    acceptance_rate: float | None
    tokens_per_step: float | None  # The acceptance length.
    prefix_cache_hit_rate: float | None
    acceptance_by_position: list[float | None]
    # The share of the steps that verified a draft.
    drafted_share: float | None = None


class Recommendation(BaseModel):
    sentence: str
    # None if nothing met the limits.
    candidate: str | None
    tokens: K | None = None
    speedup: Gain | None = None
    # Under a latency limit, the concurrency at which its throughput was highest.
    concurrency: int | None = None
    # In an open loop, the most requests per second that it held.
    rate: float | None = None
    # Against the user's own deployment: the gain, a diff, and the features that would be lost.
    against_own: Gain | None = None
    changes: list[str] = []
    lost_features: list[str] = []


class Results(BaseModel):
    version: Literal[1] = 1
    began: str
    # The time spent tuning, summed over resumptions.
    seconds: float = 0
    hardware: dict[str, Any]
    versions: dict[str, str]
    settings: TuneSettings
    baseline: StoredDeployment
    # The user's deployment. A file from before that was measured has none.
    own: StoredDeployment | None = None
    # The names of the engine options that hold a secret, and so are in no file.
    withheld: list[str]
    # The user's --config file. The deployment that is written allows no more access than it does.
    own_file: OwnFile = OwnFile()
    candidates: list[Candidate]
    # The lookup settings that the user's deployment sets explicitly.
    stated_lookup: dict[str, Any] = {}
    prompts: Prompts | None = None
    starts: list[Start] = []
    runs: list[Run] = []
    # These are filled in at the end.
    points: list[Point] = []
    # The baseline's speed in its last round, divided by that in its first.
    drift: float | None = None
    recommendation: Recommendation | None = None
    groups: list[GroupRow] = []
    # If the budget left something out, a budget that is enough for the rest.
    enough_seconds: float | None = None
    # Whether the folder has the files of an earlier recommendation, which the next one replaces.
    replaces_outputs: bool = False

    @property
    def own_candidate(self) -> Candidate | None:
        """None if the user's deployment has no drafter, and so is the baseline."""
        return next((one for one in self.candidates if one.is_own), None)

    @property
    def can_go_on(self) -> bool:
        """Whether a run that has its recommendation has more to measure."""
        return self.enough_seconds is not None or self.replaces_outputs

    def winner(self) -> Deployment | None:
        """The deployment that is recommended."""
        if (chosen := self.recommendation) is None or chosen.tokens is None:
            return None
        named = (one for one in self.candidates if one.name == chosen.candidate)
        return next((one.served(chosen.tokens) for one in named), self.baseline)

    def same_work(self, setting: Setting) -> list[Setting]:
        """The setting, and for the baseline also each K=0 that stands in for it."""
        stand_ins = (Setting(s.candidate, "sweep", 0) for s in self.starts if s.k0_is_baseline)
        return [setting, *stand_ins] if setting == BASELINE_SETTING else [setting]

    def counted_runs(self) -> list[Run]:
        """The runs of finished rounds. The rest have nothing that they can be compared with."""
        finished = {(n, repeat) for n, start in enumerate(self.starts) for repeat in start.rounds}
        return [run for run in self.runs if (run.start, run.repeat) in finished]

    def counters(self, *settings: Setting, level: Level | None = None) -> Counters:
        """The sum over the runs of these settings, at one level or at all."""
        runs = (run for run in self.counted_runs() if run.setting in settings)
        return sum((run.counters for run in runs if level in (None, run.level)), Counters())


def with_k(deployment: Deployment, k: K, max_k: int | None = None) -> Deployment:
    """K=0 is for a deployment with no drafter, which stays as it is."""
    if k != "auto":
        return (
            with_drafter(deployment, num_speculative_tokens=k, max_speculative_tokens=None)
            if k
            else deployment
        )
    drafter = deployment.drafter
    max_k = drafter.max_speculative_tokens or max_k
    changes = {"num_speculative_tokens": k, "max_speculative_tokens": max_k}
    # `auto` turns the lookup on by default, so a candidate without the lookup must say `off`.
    return with_drafter(deployment, **changes, lookup=drafter.lookup or "off")


def label(candidate: str, k: K = 0) -> str:
    name = "baseline" if candidate == BASELINE else candidate
    return f"{name} at K={k}" if k else name
