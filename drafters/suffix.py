"""Suffix decoding. On vLLM 0.32 it needs the arctic-inference package."""

from drafters.base import Method

METHOD = Method(
    name="suffix",
    vllm_name="suffix",
    summary="Drafts the most frequent continuation seen in the prompt and in earlier answers.",
    checkpoint="never",
    default_tokens=None,  # The depth of the suffix tree: each draft is cut to what looks likely.
)
