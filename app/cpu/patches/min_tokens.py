"""The V1 runner applies `min_tokens` to the bonus token by the length before the draft.

So where the draft carries an answer past its `min_tokens`, the answer cannot end at the bonus
token, and goes on with another one. Here the draft's tokens count.
"""

from functools import wraps
from typing import Any

import torch
from vllm.v1.sample.logits_processor import MinTokensLogitsProcessor
from vllm.v1.sample.metadata import SamplingMetadata
from vllm.v1.sample.rejection_sampler import RejectionSampler
from vllm.v1.spec_decode.metadata import SpecDecodeMetadata

from ...patching.tools import replaced


def apply() -> None:
    forward = RejectionSampler.forward

    @wraps(forward)
    def with_min_tokens(
        self: RejectionSampler,
        metadata: SpecDecodeMetadata,
        probs: torch.Tensor | None,
        logits: torch.Tensor,
        sampling: SamplingMetadata,
    ) -> Any:
        (rule,) = (
            one for one in sampling.logitsprocs.all if isinstance(one, MinTokensLogitsProcessor)
        )

        def to_bonus_tokens(rows: torch.Tensor) -> Any:
            remaining = {
                request: (least - metadata.num_draft_tokens[request], *rest)
                for request, (least, *rest) in rule.min_toks.items()
            }
            with replaced(rule, "min_toks", remaining):
                return rule.apply_with_spec_decode(rows, [1] * len(rows))

        with replaced(rule, "apply", to_bonus_tokens):
            return forward(self, metadata, probs, logits, sampling)

    RejectionSampler.forward = with_min_tokens
