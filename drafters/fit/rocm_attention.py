"""The attention backend that a deployment with a drafter gets on ROCm, if it names none.

vLLM's default, ROCM_ATTN, sends every step that verifies a draft to a prefill kernel, which does
not split a long context among the GPU's cores. TRITON_ATTN does, for up to 8 tokens a request.
ROCM_AITER_FA is reported at twice ROCM_ATTN's throughput with EAGLE-3 and MTP (vllm#46596).
"""

from drafters.base import Method
from drafters.fit import adaptive_verification, families
from drafters.fit.pair import Pair
from drafters.fit.platforms import UNIFIED

TRITON, AITER = "TRITON_ATTN", "ROCM_AITER_FA"
# Those that `tune` compares.
BACKENDS = (TRITON, AITER, UNIFIED, "ROCM_ATTN")
_PLAIN_CACHES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2")


def choose(pair: Pair, method: Method) -> str | None:
    """None where the user has chosen, or where the model or its cache needs a certain backend."""
    plan, target = pair.plan, pair.target
    if plan.platform != "rocm" or method.name == "none" or plan.engine.get("attention_backend"):
        return None
    if families.has_own_attention(target) or families.has_own_attention(pair.drafter):
        return None
    if str(plan.engine.get("kv_cache_dtype", "auto")) not in _PLAIN_CACHES:
        return None
    return AITER if _suits_aiter(pair, method) else TRITON


def for_drafter(backend: str, method: Method) -> str:
    """The drafter's backend beside a target on `backend`. A block's attention is not causal."""
    return TRITON if backend == UNIFIED and method.drafts_a_block else backend


def _suits_aiter(pair: Pair, method: Method) -> bool:
    plan, target = pair.plan, pair.target

    def is_on(variable: str, default: str = "0") -> bool:
        return adaptive_verification.is_on(plan.environ.get(variable, default))

    heads = target.number("num_attention_heads") or 1
    return (
        is_on("VLLM_ROCM_USE_AITER")
        and is_on("VLLM_ROCM_USE_AITER_MHA", "1")
        and not is_on("VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT")
        # The published DFlash and DSpark runs that name a backend all name TRITON_ATTN.
        and not method.drafts_a_block
        and not adaptive_verification.is_on(plan.options.get(adaptive_verification.OPTION))
        # It takes only these sizes of head and block, and a recurrent model has larger blocks.
        and (target.number("head_dim") or (target.width or 0) // heads) in (64, 128, 256)
        and str(plan.engine.get("block_size", 16)) in ("16", "32")
        and not families.is_recurrent(target)
    )
