"""With the V1 runner of vLLM 0.32 and 0.33, a seeded answer depends on the drafts.

Here it is the answer of no drafter, as `SeededSampler` makes it for V2. A V1 request's generator
moves on with each draw, so it is drawn from exactly once for each token that the request gets.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from vllm.v1.sample import rejection_sampler
from vllm.v1.sample.metadata import SamplingMetadata
from vllm.v1.sample.rejection_sampler import PLACEHOLDER_TOKEN_ID, RejectionSampler
from vllm.v1.spec_decode.metadata import SpecDecodeMetadata

from ...patching.tools import replaced


def apply() -> None:
    forward = RejectionSampler.forward

    @wraps(forward)
    def with_seeds(
        self: RejectionSampler,
        metadata: SpecDecodeMetadata,
        probs: torch.Tensor | None,
        logits: torch.Tensor,
        sampling: SamplingMetadata,
    ) -> Any:
        generators, lengths = sampling.generators, metadata.num_draft_tokens
        if not (seeded := {row: one for row, one in generators.items() if lengths[row]}):
            return forward(self, metadata, probs, logits, sampling)
        others = {row: one for row, one in generators.items() if row not in seeded}
        sampler = self.sampler.topk_topp_sampler
        draws = _Draws(sampler, seeded)
        with (
            sampler.register_forward_pre_hook(draws.keep_last_position),
            replaced(rejection_sampler, "rejection_sample", draws.verify),
        ):
            return forward(self, metadata, probs, logits, replace(sampling, generators=others))

    RejectionSampler.forward = with_seeds


class _Draws:
    """One step's draws, for the seeded requests that have a draft."""

    def __init__(self, sampler: Any, generators: Mapping[int, torch.Generator]) -> None:
        self._sampler, self._generators = sampler, generators
        self._rejection_sample = rejection_sampler.rejection_sample
        # By request: the logits after its whole draft, and the top-k and top-p that they await.
        self._last: dict[int, list[Any]] = {}

    def keep_last_position(self, _: Any, args: tuple[Any, ...]) -> None:
        logits, _, top_k, top_p = args
        for row in self._generators:
            self._last[row] = [
                None if one is None else one[row : row + 1].clone()
                for one in (logits, top_k, top_p)
            ]

    def verify(self, *args: Any, **kwargs: Any) -> Any:
        output = self._rejection_sample(*args, **kwargs)
        drafts, lengths, logits = args[0].tolist(), args[1], args[5]
        for row in self._generators:
            start, given = sum(lengths[:row]), []
            for position in range(start, start + lengths[row]):
                given.append(self._draw(row, logits[position : position + 1], None, None))
                if given[-1] != drafts[position]:
                    break
            else:
                given.append(self._draw(row, *self._last[row]))
            output[row] = PLACEHOLDER_TOKEN_ID
            output[row, : len(given)] = output.new_tensor(given)
        return output

    def _draw(self, row: int, logits: torch.Tensor, top_k: Any, top_p: Any) -> int:
        token, _ = self._sampler.forward(logits, {0: self._generators[row]}, top_k, top_p)
        return int(token)
