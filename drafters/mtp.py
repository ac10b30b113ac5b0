"""Native multi-token prediction, as in DeepSeek-V3, Qwen3.5 and MiMo."""

import re
from collections.abc import Sequence

from drafters.base import Method, fold
from drafters.checkpoint.checkpoint import HfConfig
from drafters.fit import native
from drafters.fit.pair import Lengths, Pair, Rule


class Mtp(Method):
    def answers_to(self, spelling: str) -> bool:
        # vLLM also has a name for each family, such as `deepseek_mtp`.
        return fold(spelling).rpartition("-")[2] == "mtp"

    def recognises(self, drafter: HfConfig) -> bool:
        return bool(re.search("mtp|nextn", drafter.kind)) and "gemma4_mtp" not in drafter.kind

    def rules(self, pair: Pair) -> Sequence[Rule]:
        return [
            *super().rules(pair),
            native.mtp_layers,
            native.mtp_weights,
            native.mtp_quantization,
        ]

    def lengths(self, drafter: HfConfig) -> Lengths:
        # For MiMo V2, vLLM ignores the config's count and uses one layer.
        layers = None if "mimov2" in drafter.kind else native.declared_layers(drafter)
        # In a config that vLLM has loaded, `n_predict` is the count that it settled on.
        return Lengths(self.default_tokens, multiple_of=drafter.number("n_predict") or layers or 1)


METHOD = Mtp(
    name="mtp",
    vllm_name="mtp",
    summary="Extra layers in the target's own checkpoint draft the next tokens.",
    checkpoint="optional",
    default_tokens=2,  # vLLM accepts this K with any number of MTP layers.
    is_head=True,
)
