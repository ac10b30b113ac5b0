"""N-gram drafting, also called prompt lookup."""

from drafters.base import Method, fold


class Ngram(Method):
    def answers_to(self, spelling: str) -> bool:
        return fold(spelling) in ("ngram", "n-gram", "[ngram]")


METHOD = Ngram(
    name="ngram",
    vllm_name="ngram",
    summary="Drafts what followed the last few tokens earlier in the same request.",
    checkpoint="never",
    default_tokens=4,
    default_ceiling=12,  # A long draft costs nothing to make.
)
