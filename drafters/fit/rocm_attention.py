"""Choose the attention backend on ROCm, and check a backend that the user has chosen.

vLLM's default, ROCM_ATTN, sends every step that verifies a draft to a prefill kernel, which does
not split a long context among the GPU's cores. TRITON_ATTN does, for up to 8 tokens a request.
ROCM_AITER_FA is reported at twice ROCM_ATTN's throughput with EAGLE-3 and MTP (vllm#46596).
"""

from drafters.base import Method
from drafters.checkpoint.checkpoint import Checkpoint
from drafters.fit import adaptive_verification
from drafters.fit.facts import has_own_attention, is_recurrent
from drafters.fit.pair import Findings, Pair, is_on
from drafters.fit.platforms import uses_v1_runner

TRITON, AITER, UNIFIED = "TRITON_ATTN", "ROCM_AITER_FA", "ROCM_AITER_UNIFIED_ATTN"
# The backends that `tune` compares.
BACKENDS = (TRITON, AITER, UNIFIED, "ROCM_ATTN")
_NVIDIA_ONLY = ("FLASHINFER", "CUTLASS", "FLASHMLA", "FLASH_ATTN_MLA")
_PLAIN_CACHES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2")
_USE_TRITON = "Set `attention_backend: TRITON_ATTN` under `drafter`."


def choose(pair: Pair, method: Method) -> str | None:
    """Return None if the user has chosen, or if the model or its cache needs a certain backend."""
    plan = pair.plan
    if plan.platform != "rocm" or method.name == "none" or plan.engine.get("attention_backend"):
        return None
    if has_own_attention(pair.target) or has_own_attention(pair.drafter):
        return None
    if str(plan.engine.get("kv_cache_dtype", "auto")) not in _PLAIN_CACHES:
        return None
    return AITER if _suits_aiter(pair, method) else TRITON


def for_drafter(backend: str, method: Method) -> str:
    """The drafter's backend, given the target's. UNIFIED cannot attend both ways in a block."""
    return TRITON if backend == UNIFIED and method.drafts_a_block else backend


def _suits_aiter(pair: Pair, method: Method) -> bool:
    plan = pair.plan
    return (
        is_on(plan.environ.get("VLLM_ROCM_USE_AITER"))
        and is_on(plan.environ.get("VLLM_ROCM_USE_AITER_MHA", "1"))
        and not is_on(plan.environ.get("VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT"))
        # The published DFlash and DSpark runs that name a backend all name TRITON_ATTN.
        and not method.drafts_a_block
        and not is_on(plan.options.get(adaptive_verification.OPTION))
        # AITER takes only these head and block sizes, and a recurrent model has larger blocks.
        and pair.target.head_size in (64, 128, 256)
        and str(plan.engine.get("block_size", 16)) in ("16", "32")
        and not is_recurrent(pair.target)
    )


def findings(pair: Pair, method: Method, default: str | None) -> Findings:
    """`default` is the result of `choose`."""
    platform, sections = pair.plan.platform, (pair.plan.engine, pair.plan.options)
    # The target's backend and the drafter's. Each is empty if the user has left it open.
    chosen = [str(s.get("attention_backend") or "").upper().removeprefix("AUTO") for s in sections]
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


def _rocm_drafter(pair: Pair, method: Method, target: str, own: str) -> Findings:
    # The V2 runner loads EAGLE-3 with the target's attention config, and V1 chooses again.
    as_eagle = method.vllm_name == "eagle3" and not uses_v1_runner(pair.plan, method)
    backend = own or (target if as_eagle or method.takes_target_backend(pair.drafter) else "")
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
    """Follow vLLM's rule for the attention inside a block drafter's block."""
    if (causal := drafter.get("is_causal", "causal")) is not None:
        return bool(causal)
    if (non_causal := drafter.get("sliding_window_non_causal")) is not None:
        return not non_causal
    kinds = drafter.items("layer_types")
    return bool(kinds) and all(kind == "sliding_attention" for kind in kinds)
