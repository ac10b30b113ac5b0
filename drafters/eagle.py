"""The first EAGLE, which Mistral's drafters use. Its checkpoints do not show their method."""

from drafters.base import Method

METHOD = Method(
    name="eagle",
    vllm_name="eagle",
    summary="A small head drafts from the target's last hidden state.",
    checkpoint="required",
    default_tokens=3,
    is_head=True,
)
