"""Classic speculative decoding, with a smaller model of the target's vocabulary."""

from drafters.base import Method

METHOD = Method(
    name="draft-model",
    vllm_name="draft_model",
    summary="A smaller model with the same vocabulary drafts one token at a time.",
    checkpoint="required",
    default_tokens=2,  # Each drafted token costs a whole pass through the smaller model.
)
