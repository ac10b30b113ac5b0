"""Gemma 4 MTP. vLLM calls it `mtp` too, but the drafter is a checkpoint of its own."""

from drafters.base import Method

METHOD = Method(
    name="gemma4-mtp",
    vllm_name="mtp",
    summary="A Gemma 4 assistant model drafts from the target's KV cache.",
    checkpoint="required",
    default_tokens=4,
    model_type="gemma4_mtp",
)
