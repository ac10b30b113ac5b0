"""DSpark: block drafting with a Markov head. Some targets carry it in their own checkpoint."""

from drafters.base import Method

METHOD = Method(
    name="dspark",
    vllm_name="dspark",
    summary="Drafts a block in one pass, then ties each token to the one before.",
    checkpoint="optional",
    default_tokens=None,  # The checkpoint's block size.
)
