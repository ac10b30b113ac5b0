"""Where the lookup may run, and how wide its drafts may be. Both `check` and the engine ask."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from drafters.base import Method
from drafters.fit import context, steering
from drafters.fit.pair import Findings, Lengths, Pair
from drafters.fit.platforms import uses_v1_runner

CPU_WIDTH, GPU_WIDTH = 31, 15
NEEDS_DRAFTER = (
    "The lookup works beside a drafter, and there is none. "
    "To draft from the text alone, set the method to ngram (--spec-method ngram)."
)

# Parts of a model's name in its config, without `_`. These drafters read vLLM's K themselves.
_READ_K = (
    *("dflash2", "dspine", "lilicorr", "dfly", "inkling", "musespark", "mistrallarge4"),
    *("k3dspark", "dsparkv41", "omnidspark"),
)
# vLLM gives these targets attention kernels that are sized or chosen by K, as it does with MLA.
_KERNELS_FOLLOW_K = (
    *("deepseekv4", "minimaxm3", "step5", "hyv4", "inkling", "musespark", "mistrallarge4"),
    "qwen4exp",
)
# Parts of the keys and layer types that only a model with recurrent layers has.
_RECURRENT = ("mamba", "linear_attention", "linear_attn", "linear_conv", "conv_l_cache", "ssm_")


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
    mtp_layers: int
    # Above this, vLLM takes only its multiples for K.
    multiple_of: int
    # The most tokens of one request that a step has room for.
    room: int | None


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
    if width > setup.depth and (narrow := _why_narrow(setup, width)):
        return setup.depth, narrow
    return width, reason


def _why_narrow(setup: LookupSetup, width: int) -> str | None:
    method = setup.method
    if setup.v1_runner and (method.drafts_a_block or setup.options.get("parallel_drafting")):
        return "on vLLM's V1 runner, this drafter lays its inputs out for one K"
    if _is_one_of(setup.drafter_kind, _READ_K):
        return "this drafter's model is built for one K"
    if width > setup.multiple_of and width % setup.multiple_of:
        return f"vLLM takes only multiples of {setup.multiple_of} with this drafter"
    if setup.stated_width:
        return None
    hint = "(--max-lookup-tokens overrides this)"
    if setup.recurrent:
        return f"this model keeps a state for each draft token of each request {hint}"
    if setup.mla or _is_one_of(setup.target_kind, _KERNELS_FOLLOW_K):
        return f"this model's attention kernels are made for short drafts {hint}"
    return None


def _is_one_of(kind: str, names: tuple[str, ...]) -> bool:
    plain = kind.lower().replace("_", "")
    return any(name in plain for name in names)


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
            "With `shared`, clients that use one key can learn of each other's answers by timing."
        )
        yield "warning", f"{cause} Give those who must not a key or a cache_salt of their own."


def _setup(pair: Pair, method: Method, lengths: Lengths) -> LookupSetup:
    plan, engine, target = pair.plan, pair.plan.engine, pair.target
    cpu = plan.platform == "cpu"
    synchronous = engine.get("async_scheduling") is False
    layers = " ".join([target.marks, *map(str, target.items("layer_types"))]).lower()
    limits = [context.length(engine.get(n)) for n in ("max_model_len", "max_num_batched_tokens")]
    usual = max(method.ceiling(lengths) or 0, lengths.start or 1)
    return LookupSetup(
        method,
        plan.options,
        depth=plan.ceiling or plan.tokens or usual,
        stated_width=plan.width,
        cpu=cpu,
        v1_runner=uses_v1_runner(plan, method),
        asynchronous=not (cpu or synchronous or method.checkpoint == "never"),
        watermarked=bool(engine.get("watermark_config")),
        recurrent=any(word in layers for word in _RECURRENT),
        mla=bool(target.get("kv_lora_rank")),
        target_kind=target.kind,
        drafter_kind="" if method.checkpoint == "never" else pair.drafter.kind,
        mtp_layers=lengths.multiple_of,
        multiple_of=lengths.multiple_of,
        room=min(filter(None, limits), default=None),
    )
