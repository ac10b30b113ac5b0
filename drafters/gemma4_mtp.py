"""Gemma 4 MTP. vLLM calls it `mtp` too, but the drafter is a checkpoint of its own."""

import re
from collections.abc import Sequence

from drafters.base import Method
from drafters.checkpoint.checkpoint import HfConfig
from drafters.fit import heads
from drafters.fit.pair import Findings, Pair, Rule


def family(pair: Pair) -> Findings:
    if "gemma" not in pair.target.kind:
        cause = f"A Gemma 4 assistant reads a Gemma 4's cache, and {pair.target} is not one."
        yield "error", f"{cause} Choose another drafter."


class Gemma4Mtp(Method):
    def recognises(self, drafter: HfConfig) -> bool:
        # vLLM renames the assistant to `gemma4_mtp` as it loads the config.
        return bool(re.search(r"gemma4\w*assistant|gemma4_mtp", drafter.kind))

    def rules(self, pair: Pair) -> Sequence[Rule]:
        return [heads.width, heads.vocabulary, family]


METHOD = Gemma4Mtp(
    name="gemma4-mtp",
    vllm_name="mtp",
    summary="A Gemma 4 assistant model drafts from the target's KV cache.",
    checkpoint="required",
    default_tokens=4,
    is_head=True,
    has_cache=False,
)
