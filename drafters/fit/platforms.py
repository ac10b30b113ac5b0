"""Rules for the hardware, and for settings that change the output. None overrides a choice."""

from drafters.base import Method
from drafters.checkpoint.checkpoint import Checkpoint
from drafters.fit.pair import Findings, Pair, Plan
from drafters.releases import Release

PLATFORMS = ("rocm", "cuda", "cpu")
UNIFIED = "ROCM_AITER_UNIFIED_ATTN"
_NVIDIA_ONLY = ("FLASHINFER", "CUTLASS", "FLASHMLA", "FLASH_ATTN_MLA")
_USE_TRITON = "Set `attention_backend: TRITON_ATTN` under `drafter`."


def _backends(plan: Plan) -> tuple[str, str]:
    """The target's and the drafter's. Empty where vLLM chooses."""
    chosen = (plan.engine.get("attention_backend"), plan.options.get("attention_backend"))
    target, drafter = (str(name or "").upper().removeprefix("AUTO") for name in chosen)
    return target, drafter


def output(plan: Plan) -> Findings:
    if (sampler := plan.options.get("rejection_sample_method")) in ("synthetic", "fly"):
        cause = f"rejection_sample_method {sampler} accepts tokens that the target would not give."
        yield "error", f"{cause} That changes the output, so remove it."
    reduction = plan.environ.get("VLLM_ROCM_QUICK_REDUCE_QUANTIZATION", "")
    if reduction.startswith("INT") and plan.platform in ("rocm", None):
        cause = f"VLLM_ROCM_QUICK_REDUCE_QUANTIZATION={reduction} rounds the sums between GPUs."
        yield "warning", f"{cause} That changes the numerics, with or without a drafter."


def runner(plan: Plan, method: Method) -> Findings:
    if not method.needs_v2_runner or not plan.release.has_v1_runner:
        return
    cause = f"{method.name} needs vLLM's V2 model runner"
    if plan.environ.get("VLLM_USE_V2_MODEL_RUNNER") == "0":
        yield "error", f"{cause}, which VLLM_USE_V2_MODEL_RUNNER=0 turns off. Unset it."
    elif plan.platform == "cpu":
        yield "warning", f"{cause}, which on a CPU needs triton-cpu."


def uses_v1_runner(plan: Plan, method: Method) -> bool:
    """As far as that is known without vLLM. A CPU is taken to have no Triton."""
    asked = plan.environ.get("VLLM_USE_V2_MODEL_RUNNER")
    by_default = plan.platform == "cpu" and asked != "1" and not method.needs_v2_runner
    return plan.release.has_v1_runner and (asked == "0" or by_default)


def has_cpu_state_fault(kind: str, platform: str | None, release: Release) -> bool:
    affected = any(name in kind for name in ("qwen3_5", "qwen3_next"))
    return platform == "cpu" and release.has_cpu_state_fault and affected


def cpu_state(pair: Pair, method: Method) -> Findings:
    plan = pair.plan
    varies = method.checkpoint == "never" or plan.options.get(
        "num_speculative_tokens_per_batch_size"
    )
    if varies and has_cpu_state_fault(pair.target.kind, plan.platform, plan.release):
        cause = (
            f"On a CPU, vLLM {plan.release} corrupts this model's state when a draft is under K."
        )
        yield "error", f"{cause} Use a model drafter with a fixed K, or upgrade vLLM."


def attention(pair: Pair, method: Method, default: str | None) -> Findings:
    """`default` is Draftgate's choice for the target and the drafter, where they name none."""
    platform, chosen = pair.plan.platform, _backends(pair.plan)
    if default:
        cause = "vLLM's default, ROCM_ATTN, verifies drafts in a slow prefill kernel"
        yield "ok", f"The backend will be {default}, because {cause}."
    if platform == "rocm":
        yield from _rocm_target(pair, chosen[0])
        yield from _rocm_drafter(pair, method, *(name or default or "" for name in chosen))
    for name in dict.fromkeys(chosen):
        if platform in ("cuda", "cpu") and name.startswith("ROCM_"):
            yield "error", f"{name} runs on ROCm only. Remove it, and vLLM chooses a backend."
        elif platform == "rocm" and name.startswith(_NVIDIA_ONLY):
            other = "TRITON_MLA" if "MLA" in name else "TRITON_ATTN"
            yield "error", f"{name} runs on NVIDIA only. Remove it, or use {other}."
        elif platform == "rocm" and name == "FLASH_ATTN":
            yield "warning", "FLASH_ATTN is reported not to start on ROCm. Use TRITON_ATTN."


def _rocm_target(pair: Pair, backend: str) -> Findings:
    if "gemma4" not in pair.target.kind or backend in ("", "TRITON_ATTN"):
        return
    size, hint = pair.target.number("global_head_dim") or 0, "Use --attention-backend TRITON_ATTN."
    if size > 256 and backend in ("ROCM_ATTN", "ROCM_AITER_FA"):
        yield "error", f"{backend} cannot run Gemma 4's attention heads of size {size}. {hint}"
    else:
        yield "warning", f"Gemma 4 is known to run on TRITON_ATTN, not on {backend}. {hint}"


def _inherits_backend(pair: Pair, method: Method) -> bool:
    # V2 loads EAGLE-3 with the target's attention config, and V1 chooses again.
    as_eagle = method.vllm_name == "eagle3" and not uses_v1_runner(pair.plan, method)
    return as_eagle or method.takes_target_backend(pair.drafter)


def _rocm_drafter(pair: Pair, method: Method, target: str, own: str) -> Findings:
    backend = own or (target if _inherits_backend(pair, method) else "")
    if method.drafts_a_block and not _is_causal(pair.drafter) and (own or target) == UNIFIED:
        cause = f"{UNIFIED} cannot run the non-causal attention of {method.name}"
        if backend:
            yield "error", f"{cause}. {_USE_TRITON}"
        else:
            effect = "so vLLM chooses another backend for the drafter, which names none"
            yield "warning", f"{cause}, {effect}. {_USE_TRITON}"
    elif (
        backend in ("", "ROCM_ATTN")
        and method.on_rocm_attn
        and not pair.drafter.get("kv_lora_rank")
    ):
        yield "warning", f"On ROCM_ATTN{'' if backend else ', the default'}, {method.on_rocm_attn}"


def _is_causal(drafter: Checkpoint) -> bool:
    """As vLLM decides it for a block drafter."""
    if (stated := drafter.get("is_causal", "causal")) is not None:
        return bool(stated)
    if (non_causal := drafter.get("sliding_window_non_causal")) is not None:
        return not non_causal
    kinds = drafter.items("layer_types")
    return bool(kinds) and all(kind == "sliding_attention" for kind in kinds)
