"""Decide whether K is steered and whether the lookup runs. `check` and the engine both ask here.

Every `why` is a clause that can follow "because".
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

import drafters
from drafters.fit import lookup
from drafters.fit.facts import Setup
from drafters.fit.lookup import Limit

# Given a feature's name, this says why the installed vLLM cannot run it, or returns None.
Fault = Callable[[Literal["steering", "lookup"]], str | None]

NEEDS_DRAFTER = (
    "The lookup works beside a drafter, and there is none. "
    "To draft from the text alone, set the method to ngram (--spec-method ngram)."
)
_FAILED = "the engine failed to start that way"
# Each of these keys of the speculative config needs a fixed K.
_NEED_FIXED_K = {
    "num_speculative_tokens_per_batch_size": "already sets K for each batch size",
    "enable_adaptive_verification": (
        "trims drafts on the GPU, so neither a step's time nor its acceptance follows from K"
    ),
    "prefill_skip_draft_verification": "is for an instance that verifies no drafts",
    "prefill_context_kv_only": "is for an instance that makes no drafts",
    "parallel_drafting": "lays its inputs out for one K",
}
# An extra width, for a lookup whose max width is far above max K.
_MIDDLE_WIDTH = 15


@dataclass(frozen=True)
class Feature:
    on: bool
    why: str
    # Whether it is off although the settings, or their defaults, would have it on.
    blocked: bool = False
    # The error for the user, if it is off although they asked for it explicitly.
    refusal: str | None = None


@dataclass(frozen=True)
class Features:
    # Whether Draftgate's scheduler runs. `auto`, the lookup and the admin route all need it.
    steering: Feature
    auto: Feature
    lookup: Feature
    max_k: Limit
    # This equals max K while the lookup is off.
    max_width: Limit

    def widths(self, k_values: Iterable[int]) -> list[int]:
        """The widths that vLLM is built for, in rising order."""
        middle = [_MIDDLE_WIDTH] if self.max_k.value < _MIDDLE_WIDTH < self.max_width.value else []
        return sorted({*k_values, *middle, self.max_width.value})


def decide(setup: Setup, fault: Fault = lambda _: None) -> Features:
    if setup.method.name == "none":
        off = Feature(False, "there is no drafter")
        refusal = NEEDS_DRAFTER if setup.settings.asks_for_lookup else None
        return Features(off, off, Feature(False, off.why, refusal=refusal), Limit(0), Limit(0))
    steering = _steering(setup, fault)
    auto, looks_up = _auto(setup, steering), _lookup(setup, steering, fault)
    max_k = _max_k(setup, auto.on) if steering.on else Limit(setup.start_k)
    max_width = lookup.max_width(setup, max_k.value) if looks_up.on else Limit(max_k.value)
    return Features(steering, auto, looks_up, max_k, max_width)


def _steering(setup: Setup, fault: Fault) -> Feature:
    if not setup.settings.asks_for_lookup:
        if "auto" in setup.failed or "admin" in setup.failed:
            return Feature(False, _FAILED)
        if setup.settings.fixed_k and not setup.admin:
            return Feature(False, "it is set to a number")
    if why := _why_k_must_be_fixed(setup) or fault("steering"):
        return Feature(False, why, blocked=True)
    return Feature(True, "`auto`, the lookup or the admin route needs it")


def _auto(setup: Setup, steering: Feature) -> Feature:
    explicit = setup.settings.k == "auto"
    if setup.settings.fixed_k:
        return Feature(False, f"K is set to {setup.settings.fixed_k}")
    if "auto" in setup.failed:
        return Feature(False, _FAILED)
    if not steering.on:
        cure = "Give a number, such as --spec-tokens 3."
        refusal = f"K cannot be auto here, because {steering.why}. {cure}"
        return Feature(False, steering.why, blocked=True, refusal=refusal if explicit else None)
    return Feature(True, "K is set to auto" if explicit else "that is the default")


def _lookup(setup: Setup, steering: Feature, fault: Fault) -> Feature:
    explicit = setup.settings.lookup

    def blocked(why: str, cure: str = "Set --spec-lookup off.") -> Feature:
        refusal = f"The lookup cannot run here, because {why}. {cure}"
        return Feature(False, why, blocked=True, refusal=refusal if explicit else None)

    if "lookup" in setup.failed:
        return Feature(False, _FAILED)
    if lookup.mode(explicit, setup.settings.fixed_k) == "off":
        why_off = "it is set to off" if explicit else "that is the default with a fixed K"
        return Feature(False, why_off)
    if why := lookup.obstacle(setup) if steering.on else steering.why:
        return blocked(why)
    if setup.engine.v1_runner and setup.engine.async_scheduling:
        return blocked(
            "with async scheduling, vLLM's V1 runner hides drafts from the scheduler",
            "Set --spec-lookup off, or pass --no-async-scheduling.",
        )
    if why := fault("lookup"):
        return blocked(why)
    return Feature(True, f"it is set to {explicit}" if explicit else "that is the default")


def _why_k_must_be_fixed(setup: Setup) -> str | None:
    method, engine = setup.method, setup.engine
    if not drafters.is_known(method):
        return f"the method {method.name} is not known to follow a changing K"
    for name, effect in _NEED_FIXED_K.items():
        # vLLM marks every block drafter as parallel, but those do follow a changing K.
        if engine.options.get(name) and not (name == "parallel_drafting" and method.drafts_a_block):
            return f"the drafter's {name} {effect}"
    if engine.data_parallel and setup.models.has_experts:
        return "data-parallel ranks of an MoE model deadlock when their K differs"
    if engine.pipeline_parallel:
        return "steps overlap under pipeline parallelism, so a single step cannot be timed"
    if engine.custom_scheduler:
        return "the engine has a custom scheduler (--scheduler-cls)"
    if setup.corrupts_state:
        return "on a CPU, this vLLM corrupts this model's state when a draft is shorter than K"
    if engine.replays_ssm:
        return "the kernels of --use-replayssm are planned for one K"
    return None


def _max_k(setup: Setup, auto: bool) -> Limit:
    if setup.settings.max_k or not auto:
        return Limit(setup.settings.max_k or setup.start_k)
    limit = Limit(max(setup.method.max_k(setup.lengths) or 0, setup.start_k))
    lora, states, step = setup.engine.lora, setup.states, setup.models.multiple_of
    if lora and max(lora.max_width, setup.start_k) < limit.value:
        limit = Limit(max(lora.max_width // step * step, setup.start_k), lora.why)
    lower = max(states.max_k(limit.value) // step * step, step)
    if lower < limit.value and not setup.models.drafter_sized_by_k:
        why = (
            f"at {states.requests} requests, this model's states take "
            f"{states.bytes_at(1) / 2**30:.1f} GiB for each draft token "
            "(--max-spec-tokens overrides this)"
        )
        limit = Limit(lower, why)
    return limit
