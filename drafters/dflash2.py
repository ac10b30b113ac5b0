"""DFlash2: DFlash with convolutions inside its block, and a selector that links its tokens."""

from drafters.base import Method
from drafters.checkpoint.checkpoint import HfConfig
from drafters.fit.heads import block_lengths
from drafters.fit.pair import Lengths


class DFlash2(Method):
    def recognises(self, drafter: HfConfig) -> bool:
        return "dflash2" in drafter.kind

    def lengths(self, drafter: HfConfig) -> Lengths:
        return block_lengths(drafter, from_anchor=False, usual=self.default_tokens)


METHOD = DFlash2(
    name="dflash2",
    vllm_name="dflash",
    summary="Drafts a block in one pass, then picks the likeliest path through it.",
    checkpoint="required",
    default_tokens=7,
    is_head=True,
    drafts_a_block=True,
    needs_v2_runner=True,
)
