"""Native multi-token prediction, as in DeepSeek-V3, Qwen3.5 and MiMo."""

import re
from collections.abc import Sequence

from drafters.base import Method, fold
from drafters.checkpoint.checkpoint import Checkpoint
from drafters.fit import native
from drafters.fit.pair import Lengths, Pair, Rule


class Mtp(Method):
    def answers_to(self, spelling: str) -> bool:
        # vLLM also has a name for each family, such as `deepseek_mtp`.
        return fold(spelling).rpartition("-")[2] == "mtp"

    def recognises(self, drafter: Checkpoint) -> bool:
        return bool(re.search("mtp|nextn", drafter.kind))

    def rules(self, pair: Pair) -> Sequence[Rule]:
        return [
            *super().rules(pair),
            native.mtp_layers,
            native.mtp_weights,
            native.mtp_quantization,
        ]

    def lengths(self, drafter: Checkpoint) -> Lengths:
        # For MiMo V2, vLLM has a depth of its own and does not read the config's.
        depth = None if "mimov2" in drafter.kind else native.declared_depth(drafter)
        return Lengths(self.default_tokens, multiple_of=depth or 1)


METHOD = Mtp(
    name="mtp",
    vllm_name="mtp",
    summary="Extra layers in the target's own checkpoint draft the next tokens.",
    checkpoint="optional",
    default_tokens=2,  # Above the head's depth K must be a multiple of it; 2 suits every depth.
    is_head=True,
)
