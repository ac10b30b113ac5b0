"""On a step with a draft, the V2 runner of vLLM 0.32 and 0.33 ignores `logprob_token_ids`."""

from functools import partial, wraps
from typing import Any

from vllm.v1.worker.gpu.spec_decode import rejection_sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from ...patching.tools import parameters, replaced


def apply() -> None:
    in_chunks, verify = RejectionSampler._verify_in_chunks, RejectionSampler._verify
    count_at = parameters(in_chunks).index("max_num_logprobs")
    mapping_at = parameters(verify).index("expanded_idx_mapping")
    scores = rejection_sampler.compute_topk_scores

    @wraps(in_chunks)
    def with_chosen(self: Any, *args: Any) -> Any:
        state = self.sampler.logprob_token_ids_state
        if not (max_ids := state.max_num_token_ids(args[1].idx_mapping_np)):
            return in_chunks(self, *args)
        chosen = partial(scores, logprob_token_ids_state=state, max_per_req_token_ids=max_ids)
        verify_chunk = self._verify

        def note_chunk(*chunk: Any) -> Any:  # The chunk's scores are computed next.
            chosen.keywords["expanded_idx_mapping"] = chunk[mapping_at]
            return verify_chunk(*chunk)

        with (
            replaced(self, "_verify", note_chunk),
            replaced(rejection_sampler, "compute_topk_scores", chosen),
        ):
            # With a `max_num_logprobs` of -1, vLLM would leave the logprobs out.
            return in_chunks(self, *args[:count_at], max(0, args[count_at]), *args[count_at + 1 :])

    RejectionSampler._verify_in_chunks = with_chosen
