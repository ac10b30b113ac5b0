"""DFlash: block diffusion, trained for one target."""

from drafters.base import Method
from drafters.checkpoint.checkpoint import Checkpoint
from drafters.dspark import METHOD as DSPARK
from drafters.fit.heads import block_lengths
from drafters.fit.pair import Lengths


class DFlash(Method):
    def recognises(self, drafter: Checkpoint) -> bool:
        # DSpark is built on DFlash, and may carry its marks too.
        marked = "dflash" in drafter.kind or "dflash_config" in drafter.config
        return marked and not DSPARK.recognises(drafter)

    def lengths(self, drafter: Checkpoint) -> Lengths:
        return block_lengths(drafter, from_anchor=False, usual=self.default_tokens)


METHOD = DFlash(
    name="dflash",
    vllm_name="dflash",
    summary="A small model drafts a whole block in one pass.",
    checkpoint="required",
    default_tokens=7,  # Fits a block of 8 as well as the usual 16.
    is_head=True,
    drafts_a_block=True,
    on_rocm_attn="a DFlash drafter's acceptance is reported to collapse in a batch. "
    "If it does, set `attention_backend: TRITON_ATTN` under `drafter`.",
)
