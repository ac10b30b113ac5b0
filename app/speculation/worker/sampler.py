"""Our subclasses of the V2 runner's rejection sampler. Neither makes the host wait."""

from functools import cached_property, partial
from typing import Any

import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.spec_decode import rejection_sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from ...patching.tools import parameters, replaced

# The arguments differ from release to release, so they are found by name.
_VERIFY_ARGUMENTS = parameters(RejectionSampler._verify)


class _SamplerExtension(RejectionSampler):  # type: ignore[misc]
    def __init__(self, theirs: RejectionSampler) -> None:
        """Share the state of the runner's sampler, whose class a model may have chosen."""
        self.__dict__ = theirs.__dict__


class SeededSampler(_SamplerExtension):
    """In vLLM 0.32 to 0.36, a seeded answer depends on the drafts, and so on the load.

    Here each of a seeded request's tokens is drawn as it is with no drafter, from the seed and the
    position. The draft is accepted as far as it equals those tokens. A greedy draft is accepted
    just as often that way, and `speculation.sampled` makes drafts that are accepted more often.
    """

    def _verify(self, *args: Any) -> Any:
        given = dict(zip(_VERIFY_ARGUMENTS, args, strict=False))
        states, req_indices = self.sampler.sampling_states, given["idx_mapping_np"]
        sampled = states.temperature.np[req_indices] > 0
        seeded = states.seeds_set[req_indices] & sampled
        if self.watermark_key is not None or not seeded.any():  # A watermark has its own draws.
            return super()._verify(*args)
        if self._verifies_exactly and (seeded == sampled).all():
            # The comparison is right for greedy requests too, so vLLM's kernels are spared.
            def compare(
                logits: torch.Tensor, *_: Any, **__: Any
            ) -> tuple[torch.Tensor, torch.Tensor]:
                return self._draw_and_compare(logits, given)

            with replaced(rejection_sampler, "rejection_sample", compare):
                return super()._verify(*args)
        logits, tokens, counts = super()._verify(*args)
        ours, our_counts = self._draw_and_compare(logits, given)
        chosen = async_tensor_h2d(seeded.tolist(), dtype=torch.bool, device=tokens.device)
        tokens = torch.where(chosen[:, None], ours, tokens)
        return logits, tokens, torch.where(chosen, our_counts, counts)

    @property
    def _verifies_exactly(self) -> bool:
        """Whether a greedy request's draft is accepted only where it has the highest logit."""
        return self.synthetic_conditional_rates is None and not getattr(self, "fly_window_size", 0)

    def _draw_and_compare(
        self, logits: torch.Tensor, given: dict[str, Any]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        states = self.sampler.sampling_states
        drawn = gumbel_sample(
            logits,
            given["expanded_idx_mapping"],
            states.temperature.gpu,
            states.seeds.gpu,
            given["pos"],
            apply_temperature=False,
            is_drafting=False,
            use_fp64=self.sampler.use_fp64_gumbel,
        )
        # 0.32 and 0.33 have a second copy of the drafts, without those that a grammar rules out.
        inputs = given.get("verify_draft_sampled", given["draft_sampled"])
        return _compare(drawn, inputs, given["cu_num_logits"], 1 + self.num_speculative_steps)


class ChosenLogprobsSampler(_SamplerExtension):
    """On a step with a draft, vLLM 0.32 and 0.33 ignore a request's `logprob_token_ids`."""

    @cached_property
    def _in_chunks_arguments(self) -> list[str]:
        return parameters(RejectionSampler._verify_in_chunks)

    def _verify_in_chunks(self, *args: Any) -> Any:
        given = dict(zip(self._in_chunks_arguments, args, strict=False))
        state = self.sampler.logprob_token_ids_state
        if not (max_ids := state.max_num_token_ids(given["input_batch"].idx_mapping_np)):
            return super()._verify_in_chunks(*args)
        scores = partial(
            rejection_sampler.compute_topk_scores,
            logprob_token_ids_state=state,
            max_per_req_token_ids=max_ids,
        )
        verify = self._verify

        def note_chunk(*chunk: Any) -> Any:  # This chunk's scores are computed next.
            mapping = chunk[_VERIFY_ARGUMENTS.index("expanded_idx_mapping")]
            scores.keywords["expanded_idx_mapping"] = mapping
            return verify(*chunk)

        # With a `max_num_logprobs` of -1, vLLM would leave the logprobs out.
        given["max_num_logprobs"] = max(0, given["max_num_logprobs"])
        with (
            replaced(self, "_verify", note_chunk),
            replaced(rejection_sampler, "compute_topk_scores", scores),
        ):
            return super()._verify_in_chunks(*given.values())


def _compare(
    drawn: torch.Tensor, inputs: torch.Tensor, bounds: torch.Tensor, width: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each request's tokens, and how many of them it gets.

    `bounds` has each request's first row. The draft token at a row is the next row's input.
    """
    rows = bounds[:-1, None] + torch.arange(width, device=drawn.device)
    drafted, last = rows + 1 < bounds[1:, None], len(drawn) - 1
    tokens = drawn[rows.clamp(max=last)]
    accepted = drafted & (tokens == inputs[(rows + 1).clamp(max=last)])
    return tokens, 1 + accepted.cumprod(dim=1).sum(dim=1, dtype=torch.int32)
