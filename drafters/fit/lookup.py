"""Where the lookup may run, and how wide its drafts may be. Both `check` and the engine ask."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from drafters.base import Method
from drafters.fit import architecture, context, families, lora, steering
from drafters.fit.pair import Findings, Lengths, Pair
from drafters.fit.platforms import uses_v1_runner

CPU_WIDTH, GPU_WIDTH = 31, 15
NEEDS_DRAFTER = (
    "The lookup works beside a drafter, and there is none. "
    "To draft from the text alone, set the method to ngram (--spec-method ngram)."
)

# The block drafters that draft at their own depth while vLLM is built for the lookup's wider K.
# Most others read vLLM's K themselves, so one that is not listed gets no wider lookup.
_BLOCKS_AT_ANY_K = (
    *("DFlashDraftModel", "DFlashLagunaForCausalLM", "DFlashMuseGlimmerAssistantModel"),
    *("Qwen3DSparkModel", "Gemma4DSparkModel", "DSparkDraftModel"),
)
# The other drafters that read vLLM's K themselves.
_READ_K = ("inkling", "musespark", "mistrallarge4")


@dataclass(frozen=True)
class LookupSetup:
    method: Method
    # vLLM's speculative config.
    options: Mapping[str, Any]
    # The ceiling of K, and `max_lookup_tokens` if it was stated.
    depth: int
    stated_width: int | None
    cpu: bool
    v1_runner: bool
    asynchronous: bool
    watermarked: bool
    recurrent: bool
    mla: bool
    # The names that each config gives its model.
    target_kind: str
    drafter_kind: str
    # What vLLM loads the drafter as, if that is known.
    architecture: str | None
    mtp_layers: int
    # Above this, vLLM takes only its multiples for K.
    multiple_of: int
    # The most tokens of one request that a step has room for.
    room: int | None
    lora: lora.StepBudget | None


def mode(stated: str | None, fixed_tokens: int | None) -> str:
    return stated or ("request" if fixed_tokens is None else "off")


def obstacle(setup: LookupSetup) -> str | None:
    """Why the lookup must stay off where K can be steered, as a clause."""
    if setup.watermarked:
        return "a watermark needs the drafter's own sampled tokens"
    if setup.options.get("draft_sample_method") == "probabilistic":
        return "with probabilistic drafts, a replaced draft would change sampled output"
    if (sampler := setup.options.get("rejection_sample_method")) not in (None, "standard", "block"):
        return f"rejection_sample_method {sampler} may accept a wrong draft"
    if setup.method.name == "mtp" and setup.mtp_layers > 1:
        return "MTP with several layers keeps state that only fits its own drafts"
    if setup.v1_runner and setup.asynchronous:
        return "with asynchronous scheduling, vLLM's V1 runner hides drafts from the scheduler"
    return None


def refusal(reason: str) -> str:
    hint = "Set --spec-lookup off"
    if "asynchronous" in reason:
        hint += ", or pass --no-async-scheduling"
    return f"The lookup cannot run here, because {reason}. {hint}."


def widest(setup: LookupSetup) -> tuple[int, str | None]:
    """The widest draft, and a clause that says why if that is not what was asked for."""
    wanted = setup.stated_width or (CPU_WIDTH if setup.cpu else GPU_WIDTH)
    if wanted <= setup.depth:
        below = setup.stated_width and wanted < setup.depth
        return setup.depth, "the drafter itself may draft that many" if below else None
    width, reason = wanted, None
    if setup.room is not None:
        # vLLM sets room aside for the widest draft, and stops drafting that far from the end.
        most = setup.room // (2 if setup.stated_width else 4)
        if most < wanted:
            width = max(most, setup.depth)
            reason = "max_model_len or max_num_batched_tokens leaves no room for more"
    if setup.lora and setup.lora.max_width < width:
        width, reason = max(setup.lora.max_width, setup.depth), str(setup.lora)
    if width > setup.depth and (narrow := _why_narrow(setup, width)):
        return setup.depth, narrow
    return width, reason


def _why_narrow(setup: LookupSetup, width: int) -> str | None:
    method = setup.method
    if setup.v1_runner and (method.drafts_a_block or setup.options.get("parallel_drafting")):
        return "on vLLM's V1 runner, this drafter lays its inputs out for one K"
    if families.is_one_of(setup.drafter_kind, _READ_K) or (
        method.drafts_a_block and setup.architecture not in _BLOCKS_AT_ANY_K
    ):
        return "vLLM builds this drafter's model for one K"
    if width > setup.multiple_of and width % setup.multiple_of:
        return f"vLLM takes only multiples of {setup.multiple_of} with this drafter"
    if setup.stated_width:
        return None
    hint = "(--max-lookup-tokens overrides this)"
    if setup.recurrent:
        return f"this model keeps a state for each draft token of each request {hint}"
    if setup.mla or families.is_one_of(setup.target_kind, families.KERNELS_FOLLOW_K):
        return f"this model's attention kernels are made for short drafts {hint}"
    return None


def findings(pair: Pair, method: Method, lengths: Lengths) -> Findings:
    plan = pair.plan
    if (chosen := mode(plan.lookup, plan.tokens)) == "off":
        return
    setup = _setup(pair, method, lengths)
    if reason := steering.obstacle(steering.setup_of(pair, method)) or obstacle(setup):
        if plan.lookup:
            yield "error", refusal(reason)
        else:
            yield "ok", f"The lookup will be off, because {reason}."
        return
    width, reason = widest(setup)
    if reason:
        yield "ok", f"The lookup will draft at most {width} tokens, because {reason}."
    if chosen == "shared":
        cause = (
            "With `shared`, clients of one key name can learn of each other's answers by timing."
        )
        yield "warning", f"{cause} To keep two apart, give each its own key name or cache_salt."


def _setup(pair: Pair, method: Method, lengths: Lengths) -> LookupSetup:
    plan, engine, target = pair.plan, pair.plan.engine, pair.target
    cpu = plan.platform == "cpu"
    synchronous = engine.get("async_scheduling") is False
    limits = [context.length(engine.get(n)) for n in ("max_model_len", "max_num_batched_tokens")]
    budget = lora.budget_of(plan)
    usual = steering.default_ceiling(method, lengths, lengths.start or 1, budget)
    return LookupSetup(
        method,
        plan.options,
        depth=plan.ceiling or plan.tokens or usual,
        stated_width=plan.width,
        cpu=cpu,
        v1_runner=uses_v1_runner(plan, method),
        asynchronous=not (cpu or synchronous or method.checkpoint == "never"),
        watermarked=bool(engine.get("watermark_config")),
        recurrent=families.is_recurrent(target),
        mla=bool(target.get("kv_lora_rank")),
        target_kind=target.kind,
        drafter_kind="" if method.checkpoint == "never" else pair.drafter.kind,
        architecture=architecture.resolved(pair.drafter, method.vllm_name),
        mtp_layers=lengths.multiple_of,
        multiple_of=lengths.multiple_of,
        room=min(filter(None, limits), default=None),
        lora=budget,
    )
