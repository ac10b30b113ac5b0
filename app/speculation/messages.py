"""What the front end, the scheduler and the worker tell each other about the lookup."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

# Keys of `SamplingParams.extra_args`. Only the front end may set them.
# The prompt's last few token ids, and then the prediction's. The prediction is cut to
# `MAX_PREDICTED` tokens, or to the model's length.
PREDICTION = "draftgate_prediction"
# From 1 to 2**62. Requests share answers only within one scope. One with no scope shares nothing.
SCOPE = "draftgate_scope"
# The same number for vLLM's `suffix`, which shares answers whatever the lookup's mode is.
SUFFIX_SCOPE = "draftgate_suffix_scope"
MAX_PREDICTED = 32768

# A key of `EngineCoreOutput.trace_headers`, the only field with room for our data. Its value is
# "accepted,rejected": the prediction's tokens in that step.
COUNTS = "draftgate-prediction"

# Attributes that we add to `SchedulerOutput` and `ModelRunnerOutput`, on the V2 runner.
COMMAND = "draftgate_lookup_command"
REPORT = "draftgate_lookup_report"

_SETTINGS = "draftgate_lookup"


@dataclass(frozen=True)
class LookupSettings:
    """Kept in vLLM's `additional_config`, which reaches every process."""

    shared: bool
    # The ceiling of the drafter's own K.
    depth: int
    # What a step may verify where the whole batch has one width. They rise from 0, and the last
    # is vLLM's `num_speculative_tokens`.
    widths: list[int]
    # Whether the lookup stays on while K is a number above 0.
    with_fixed_k: bool
    # As in `EngineTraits`.
    drafts_a_block: bool = False
    graph_tokens: int | None = None

    def store(self, config: Any) -> None:
        config.additional_config = {**config.additional_config, _SETTINGS: asdict(self)}

    @classmethod
    def of(cls, config: Any) -> "LookupSettings | None":
        stored = config.additional_config.get(_SETTINGS)
        return None if stored is None else cls(**stored)


class LookupCommand(NamedTuple):
    """Makes the worker look up. The step's `num_spec_tokens_to_schedule` is the greatest width."""

    depth: int
    # See `Search.draft`.
    override_lengths: Sequence[int]


def extra_args(params: Any) -> dict[str, Any]:
    return (params and params.extra_args) or {}


def suffix_scope(params: Any) -> int:
    """0 for the requests of a warm-up, which no client's has."""
    return int(extra_args(params).get(SUFFIX_SCOPE, 0))
