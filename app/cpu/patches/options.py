"""With a drafter, the V1 runner drops `min_p` and `logit_bias`, and crashes on `logprob_token_ids`.

Here each holds at every position of a draft, as it does with no drafter.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import wraps
from itertools import accumulate, pairwise
from typing import Any

import torch
from vllm.v1.sample import logits_processor as processors
from vllm.v1.sample.metadata import SamplingMetadata
from vllm.v1.sample.rejection_sampler import RejectionSampler
from vllm.v1.spec_decode.metadata import SpecDecodeMetadata
from vllm.v1.worker import gpu_model_runner

from ...patching.tools import replaced


def apply() -> None:
    build, forward = gpu_model_runner.build_logitsprocs, RejectionSampler.forward
    process = RejectionSampler.apply_logits_processors

    def build_logitsprocs(config: Any, device: Any, pin: bool, pooling: bool, custom: Any) -> Any:
        if custom:  # vLLM refuses these, since they would not see a draft's positions.
            return build(config, device, pin, pooling, custom)
        kinds = processors.BUILTIN_LOGITS_PROCESSORS
        return processors.LogitsProcessors(kind(config, device, pin) for kind in kinds)

    def apply_logits_processors(
        self: RejectionSampler,
        logits: torch.Tensor,
        sampling: SamplingMetadata,
        metadata: SpecDecodeMetadata,
    ) -> Any:
        by_kind = {type(one): one for one in sampling.logitsprocs.all}
        # In the order of vLLM's own sampler: the bias, the penalties, and then min_p.
        if biases := by_kind[processors.LogitBiasLogitsProcessor].biases:
            for request, rows in _by_request(logits, metadata):
                if bias := biases.get(request):
                    rows[:, list(bias)] += rows.new_tensor(list(bias.values()))
        logits = process(self, logits, sampling, metadata)
        if (min_p := by_kind[processors.MinPLogitsProcessor]).min_p_count:
            assert sampling.temperature is not None  # A greedy request has no min_p.
            for request, rows in _by_request(logits, metadata):
                if share := min_p.get_min_p_by_index(request):
                    # The temperature is applied later, so it scales the bound instead.
                    reach = sampling.temperature[request] * math.log(share)
                    rows.masked_fill_(rows < rows.amax(dim=1, keepdim=True) + reach, -math.inf)
        return logits

    @wraps(forward)
    def with_chosen_logprobs(
        self: RejectionSampler,
        metadata: SpecDecodeMetadata,
        probs: torch.Tensor | None,
        logits: torch.Tensor,
        sampling: SamplingMetadata,
    ) -> Any:
        if not (chosen := sampling.logprob_token_ids):
            return forward(self, metadata, probs, logits, sampling)
        count = max(sampling.max_num_logprobs or 0, *map(len, chosen.values()))
        sampling = replace(sampling, logprob_token_ids=None, max_num_logprobs=count)
        gather = self.sampler.gather_logprobs

        def gather_logprobs(logprobs: torch.Tensor, *args: Any) -> Any:
            return _put_first(chosen, gather(logprobs, *args), logprobs, metadata.max_spec_len + 1)

        with replaced(self.sampler, "gather_logprobs", gather_logprobs):
            return forward(self, metadata, probs, logits, sampling)

    gpu_model_runner.build_logitsprocs = build_logitsprocs
    RejectionSampler.apply_logits_processors = apply_logits_processors
    RejectionSampler.forward = with_chosen_logprobs


def _by_request(
    logits: torch.Tensor, metadata: SpecDecodeMetadata
) -> Iterator[tuple[int, torch.Tensor]]:
    """Views of the rows of each request that has a draft."""
    bounds = pairwise(accumulate(metadata.num_draft_tokens, initial=0))
    return ((request, logits[a:b]) for request, (a, b) in enumerate(bounds) if a < b)


def _put_first(
    chosen: Mapping[int, Sequence[int]], top: Any, logprobs: torch.Tensor, width: int
) -> Any:
    """Each request has `width` rows. Their first column is the sampled token's."""
    for request, ids in chosen.items():
        rows, columns = slice(request * width, (request + 1) * width), slice(1, 1 + len(ids))
        top.logprob_token_ids[rows, columns] = top.logprob_token_ids.new_tensor(ids)
        top.logprobs[rows, columns] = logprobs[rows, list(ids)]
    return top
