"""Sampling options that vLLM accepts and then cannot run. Each is refused before it is sent."""

from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import RequestOutputKind


def refuse_what_would_fail(params: Any, config: Any) -> None:
    # 0.32 to 0.35. It ends the engine on the V1 runner, and V2 ignores it on a step with a draft.
    if params.logprob_token_ids and config.speculative_config is not None:
        raise VLLMValidationError(
            "logprob_token_ids cannot be served with a drafter. Ask for top logprobs instead.",
            parameter="logprob_token_ids",
        )
    # 0.32 to 0.35. When two answers' chunks are merged, one loses its prompt's logprobs.
    streamed = params.output_kind == RequestOutputKind.DELTA
    if streamed and params.n > 1 and params.prompt_logprobs is not None:
        raise VLLMValidationError(
            "A prompt's logprobs cannot be streamed with n above 1. Drop echo, stream or n.",
            parameter="n",
        )
