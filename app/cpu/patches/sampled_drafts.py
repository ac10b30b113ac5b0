"""Sampled drafts on the V1 runner of a CPU. `speculation.sampled` explains them.

Each of a seeded request's tokens takes one draw from its generator. So a copy of the generator
gives the drafter the noise that the target's next tokens will have.
"""

from functools import wraps
from typing import Any

import torch
from vllm.v1.sample.metadata import SamplingMetadata
from vllm.v1.sample.ops.topk_topp_sampler import TopKTopPSampler, apply_top_k_top_p
from vllm.v1.spec_decode.llm_base_proposer import SpecDecodeBaseProposer

from ...speculation.sampled import TEMPERATURE_SHARE


def apply() -> None:
    propose, greedy = SpecDecodeBaseProposer.propose, SpecDecodeBaseProposer._sample_draft_tokens

    @wraps(propose)
    def with_draws(self: Any, *args: Any, sampling_metadata: SamplingMetadata, **more: Any) -> Any:
        seeded = sampling_metadata.generators
        self.draftgate_draws = Draws(sampling_metadata, self.use_fp64_gumbel) if seeded else None
        return propose(self, *args, sampling_metadata=sampling_metadata, **more)

    def sample(self: Any, hidden: torch.Tensor, sampling: SamplingMetadata) -> Any:
        if (draws := draws_of(self)) is None:
            return greedy(self, hidden, sampling)
        # A block drafter has a row for each position of each request.
        logits = self.model.compute_logits(hidden).unflatten(0, (len(draws.temperature), -1))
        tokens = [draws.next(position)[0] for position in logits.unbind(1)]
        return torch.stack(tokens, dim=1).flatten(), None

    SpecDecodeBaseProposer.propose, SpecDecodeBaseProposer._sample_draft_tokens = with_draws, sample


def draws_of(proposer: SpecDecodeBaseProposer) -> "Draws | None":
    """None if the drafts that it is making are greedy."""
    return getattr(proposer, "draftgate_draws", None)


class Draws:
    """One step's drafts."""

    def __init__(self, sampling: SamplingMetadata, use_fp64: bool) -> None:
        self._sampling, self._sampler = sampling, TopKTopPSampler(use_fp64_gumbel=use_fp64)
        self.temperature: torch.Tensor = sampling.temperature
        self._rows = list(sampling.generators)
        copies = (generator.clone_state() for generator in sampling.generators.values())
        self._generators = dict(enumerate(copies))

    def next(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each request's next draft token, and the logits that it was chosen from."""
        sampling, rows, logits = self._sampling, self._rows, logits.float()
        top_k, top_p = (
            one if one is None else one[rows] for one in (sampling.top_k, sampling.top_p)
        )
        kept = apply_top_k_top_p(logits[rows] / self.temperature[rows, None], top_k, top_p)
        tokens, logits[rows] = logits.argmax(dim=-1), kept / TEMPERATURE_SHARE
        tokens[rows] = self._sampler(logits[rows], self._generators, None, None)[0].long()
        return tokens, logits
