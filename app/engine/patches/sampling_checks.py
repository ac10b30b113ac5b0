"""Where vLLM's checks of sampling options do not match what the engine can run."""

import copy
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams


def allow_with_a_drafter() -> None:
    """The V2 runner verifies these options correctly, and `options_v1` makes V1 do so."""
    if hasattr(SamplingParams, "_validate_spec_decode"):  # `min_p` and `logit_bias`, up to 0.34.
        SamplingParams._validate_spec_decode = lambda params, config: None
    # Beam search with `allowed_token_ids`, from 0.34. It asks for one token, which has no draft.
    if configure := getattr(BeamSearchParams, "configure_logprobs", None):

        def configure_logprobs(beams: Any, params: Any, config: Any) -> None:
            config = copy.copy(config)
            config.speculative_config = None
            configure(beams, params, config)

        BeamSearchParams.configure_logprobs = configure_logprobs


def refuse_what_would_fail(params: Any) -> None:
    # When vLLM 0.32 to 0.36 merge the chunks of two answers, one loses its prompt's logprobs.
    streamed = params.output_kind == RequestOutputKind.DELTA
    if streamed and params.n > 1 and params.prompt_logprobs is not None:
        raise VLLMValidationError(
            "A prompt's logprobs cannot be streamed with n above 1. Drop echo, stream or n.",
            parameter="n",
        )
