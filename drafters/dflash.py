"""DFlash: block diffusion, trained for one target."""

import re

from drafters.base import Method
from drafters.checkpoint.checkpoint import HfConfig
from drafters.dflash2 import METHOD as DFLASH2
from drafters.dspark import METHOD as DSPARK
from drafters.fit.heads import block_lengths
from drafters.fit.pair import Lengths


class DFlash(Method):
    """vLLM also serves LiLiCorr, XPress and DSpine under this method."""

    def recognises(self, drafter: HfConfig) -> bool:
        marked = re.search("dflash|lilicorr|xpress|dspine", drafter.kind)
        # DSpark and DFlash2 are built on DFlash, and may carry its marks too.
        built_on = DSPARK.recognises(drafter) or DFLASH2.recognises(drafter)
        return bool(marked or "dflash_config" in drafter.config) and not built_on

    def lengths(self, drafter: HfConfig) -> Lengths:
        if (allowed := self.allowed_tokens(drafter)) and len(allowed) == 1:
            return Lengths(allowed[0], allowed[0])
        return block_lengths(drafter, from_anchor=False, usual=self.default_tokens)

    def allowed_tokens(self, drafter: HfConfig) -> range | None:
        block = drafter.number("block_size")
        if "xpress" in drafter.kind:  # Its weights have a row for each position of the block.
            steps = drafter.number("num_speculative_steps") or 15
            block = drafter.number("xpress_block_size") or steps + 1
        if block and re.search("xpress|dspine", drafter.kind):
            return range(block - 1, block)
        return range(1, block) if block and "lilicorr" in drafter.kind else None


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
