"""EAGLE-3: a one-layer head trained for one target."""

import re

from drafters.base import Method
from drafters.checkpoint.checkpoint import HfConfig
from drafters.fit.heads import suggested_tokens
from drafters.fit.pair import Lengths


class Eagle3(Method):
    def recognises(self, drafter: HfConfig) -> bool:
        if "peagle" in drafter.kind:  # vLLM serves P-EAGLE as EAGLE-3 with parallel drafting.
            return True
        if re.search("dflash|dspark|dspine|xpress", drafter.kind) or drafter.get("block_size"):
            return False
        if "eagle3" in drafter.kind or drafter.is_speculators:
            return "eagle3" in drafter.kind
        # The authors' own checkpoints call themselves plain Llamas.
        return drafter.get("draft_vocab_size", "eagle_aux_hidden_state_layer_ids") is not None

    def lengths(self, drafter: HfConfig) -> Lengths:
        return Lengths(suggested_tokens(drafter) or self.default_tokens)


METHOD = Eagle3(
    name="eagle3",
    vllm_name="eagle3",
    summary="A small head drafts from the hidden states of three of the target's layers.",
    checkpoint="required",
    default_tokens=3,
    is_head=True,
    on_rocm_attn="EAGLE-3 is reported at half the throughput of ROCM_AITER_FA. "
    "Measure that too, with `attention_backend` under `drafter`.",
)
