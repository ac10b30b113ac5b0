"""Classic speculative decoding, with a smaller model of the target's vocabulary."""

import re
from collections.abc import Sequence

from drafters.base import Method
from drafters.checkpoint.checkpoint import HfConfig
from drafters.fit import native, vocabulary
from drafters.fit.pair import Findings, Pair, Rule

_HEADS = re.compile("eagle|draft|dflash|dspark|medusa|speculat|assistant|target|markov")


def own_mtp(pair: Pair) -> Findings:
    if native.declared_layers(pair.drafter):
        cause = f"{pair.drafter} has MTP layers, and vLLM may take it for an MTP drafter."
        yield "warning", f"{cause} If it does not start, use the method mtp with no drafter model."


class DraftModel(Method):
    def recognises(self, drafter: HfConfig) -> bool:
        plain = not _HEADS.search(drafter.marks) and not native.may_have_mtp(drafter)
        # An unmarked checkpoint of a layer or two may well be a head.
        return plain and (drafter.num_layers or 0) >= 4

    def rules(self, pair: Pair) -> Sequence[Rule]:
        return [vocabulary.vocabulary, vocabulary.tokenizer, own_mtp]


METHOD = DraftModel(
    name="draft-model",
    vllm_name="draft_model",
    summary="A smaller model with the same vocabulary drafts one token at a time.",
    checkpoint="required",
    default_tokens=2,  # Each drafted token costs a whole pass through the smaller model.
)
