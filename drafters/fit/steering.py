"""Where K must not change while the engine runs. Both `check` and the engine ask here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import drafters
from drafters.base import Method
from drafters.fit import lora
from drafters.fit.adaptive_verification import is_on
from drafters.fit.pair import Findings, Lengths, Pair
from drafters.fit.platforms import has_cpu_state_fault

_OPTIONS = {
    "num_speculative_tokens_per_batch_size": "already sets K for each batch size",
    "enable_adaptive_verification": (
        "trims drafts on the GPU, so neither a step's time nor its acceptance follows from K"
    ),
    "prefill_skip_draft_verification": "is for an instance that verifies no drafts",
    "prefill_context_kv_only": "is for an instance that makes no drafts",
    "parallel_drafting": "lays its inputs out for one K",
}
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


@dataclass(frozen=True)
class SteeringSetup:
    method: Method
    # vLLM's speculative config.
    options: Mapping[str, Any]
    experts_across_ranks: bool
    pipelined: bool
    own_scheduler: bool
    cpu_state_fault: bool
    replays_ssm: bool


def obstacle(setup: SteeringSetup) -> str | None:
    """Why K must stay fixed, as a clause."""
    method = setup.method
    if not drafters.is_known(method):
        return f"the method {method.name} is not known to follow a changing K"
    for name, what in _OPTIONS.items():
        # vLLM marks a block drafter as parallel, and those do follow.
        if setup.options.get(name) and not (name == "parallel_drafting" and method.drafts_a_block):
            return f"the drafter's {name} {what}"
    if setup.experts_across_ranks:
        return "data-parallel ranks of an MoE model deadlock when their K differs"
    if setup.pipelined:
        return "steps overlap under pipeline parallelism, so one cannot be timed"
    if setup.own_scheduler:
        return "the engine has a scheduler of its own (--scheduler-cls)"
    if setup.cpu_state_fault:
        return "on a CPU, this vLLM corrupts this model's state when a draft is under K"
    if setup.replays_ssm:
        return "the kernels of --use-replayssm are planned for one K"
    return None


def default_ceiling(
    method: Method, lengths: Lengths | None, start: int, budget: lora.StepBudget | None
) -> int:
    """The highest K for `auto`, where none is stated."""
    ceiling = method.ceiling(lengths) or 0
    if budget and budget.max_width < ceiling:
        step = lengths.multiple_of if lengths else 1
        ceiling = budget.max_width // step * step
    return max(ceiling, start)


def refusal(reason: str) -> str:
    return f"K cannot be auto here, because {reason}. Give a number, such as --spec-tokens 3."


def setup_of(pair: Pair, method: Method) -> SteeringSetup:
    plan, engine = pair.plan, pair.plan.engine

    def several(name: str) -> bool:
        return str(engine.get(name, 1)) != "1"

    has_experts = (pair.target.number(*_EXPERTS) or 0) > 0
    return SteeringSetup(
        method,
        {"parallel_drafting": "peagle" in pair.drafter.kind, **plan.options},
        experts_across_ranks=has_experts and several("data_parallel_size"),
        pipelined=several("pipeline_parallel_size"),
        own_scheduler=bool(engine.get("scheduler_cls")),
        cpu_state_fault=has_cpu_state_fault(pair.target.kind, plan.platform, plan.release),
        replays_ssm=is_on(engine.get("use_replayssm")),
    )


def findings(pair: Pair, method: Method) -> Findings:
    if pair.plan.tokens is not None:
        return
    if (reason := obstacle(setup_of(pair, method))) and pair.plan.auto:
        yield "error", refusal(reason)
    elif reason:
        yield "ok", f"K will be fixed, because {reason}."


def range_of_auto(pair: Pair, method: Method, lengths: Lengths) -> Findings:
    plan = pair.plan
    if plan.tokens is not None or not lengths.start or obstacle(setup_of(pair, method)):
        return
    budget = lora.budget_of(plan)
    ceiling = plan.ceiling or default_ceiling(method, lengths, lengths.start, budget)
    lowered = not plan.ceiling and ceiling < (method.ceiling(lengths) or 0)
    cause = f", because {budget}" if lowered else ""
    yield "ok", f"K will follow the load, from 0 to {ceiling}{cause}."
