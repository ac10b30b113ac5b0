"""DSpark: block drafting with a Markov head. Some targets carry it in their own checkpoint."""

from collections.abc import Sequence

from drafters.base import Method
from drafters.checkpoint.checkpoint import HfConfig
from drafters.fit.heads import block_lengths
from drafters.fit.pair import Findings, Lengths, Pair, Rule


def built_in_drafter(pair: Pair) -> Findings:
    target = pair.target
    if "dspark" in target.marks:
        yield "ok", f"{target} carries its own DSpark drafter."
    elif any("dspark" in name for name in target.source.names()):
        yield "not checked", f"The drafter in the dspark folder of {target} was not read."
    else:
        yield "error", f"{target} carries no DSpark drafter. Name one with --spec-model."


class DSpark(Method):
    def recognises(self, drafter: HfConfig) -> bool:
        if "dspark" in drafter.kind:
            return True
        return drafter.get("markov_rank") is not None and "dflash" not in drafter.kind

    def rules(self, pair: Pair) -> Sequence[Rule]:
        return [built_in_drafter] if pair.built_in else super().rules(pair)

    def takes_target_backend(self, drafter: HfConfig) -> bool:
        # Only DeepSeek-V4's and V4.1's do, because they share the layout of the target's cache.
        return "deepseek_v4" in drafter.kind

    def lengths(self, drafter: HfConfig) -> Lengths:
        return block_lengths(drafter, from_anchor=not drafter.is_speculators, usual=None)

    def allowed_tokens(self, drafter: HfConfig) -> range | None:
        block = drafter.number("block_size")
        return range(1, block + 1) if block and "cohere" in drafter.kind else None


METHOD = DSpark(
    name="dspark",
    vllm_name="dspark",
    summary="Drafts a block in one pass, then ties each token to the one before.",
    checkpoint="optional",
    default_tokens=None,  # The checkpoint's block size.
    is_head=True,
    drafts_a_block=True,
    needs_v2_runner=True,
    on_rocm_attn="each draft is verified in a prefill kernel, which is slow for a long context. "
    "Remove the backend, or measure TRITON_ATTN too.",
)
