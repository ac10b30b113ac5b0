"""vLLM's n-gram method. It is a drafter, and is not Draftgate's lookup, which runs beside one."""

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
    # A long draft costs nothing to make. V2 verifies all K tokens even where nothing matched, but
    # `auto` counts those as rejected, so it goes this high only on text that repeats.
    default_ceiling=12,
)
