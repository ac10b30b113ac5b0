"""EAGLE-3: a one-layer head trained for one target."""

from drafters.base import Method

METHOD = Method(
    name="eagle3",
    vllm_name="eagle3",
    summary="A small head drafts from the hidden states of three of the target's layers.",
    checkpoint="required",
    default_tokens=3,
)
