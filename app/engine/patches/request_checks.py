"""Refuse the requests that would harm the server, and allow some that vLLM refuses needlessly."""

from __future__ import annotations

import argparse
import copy
import os
from typing import TYPE_CHECKING, Any

from vllm.exceptions import VLLMError, VLLMValidationError
from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY, MediaConnector
from vllm.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams

from ... import defaults

if TYPE_CHECKING:
    from vllm import AsyncLLMEngine
    from vllm.config import VllmConfig
    from vllm.renderers.inputs.preprocess import SingletonDictPrompt
    from vllm.renderers.inputs.tokenize import SingletonTokPrompt
    from vllm.renderers.params import TokenizeParams

# vLLM takes an empty list to mean any host. No host has this name, which vLLM's refusal shows.
_NO_HOST = "none: send a data: URL, or start the gateway with --allowed-media-domains"
_ANY_HOST = "*"


class _Connector(MediaConnector):  # type: ignore[misc]
    """Answers 400 where vLLM answers 500: for a forbidden file, or a host that is unreachable."""

    async def load_from_url_async(self, url: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return await super().load_from_url_async(url, *args, **kwargs)
        except (ValueError, VLLMError):
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, RuntimeError) else f"{type(error).__name__}."
            message = f"An image, sound or video cannot be loaded: {cause} Send it as a data: URL."
            raise VLLMValidationError(message) from error


def restrict_media(args: argparse.Namespace) -> None:
    """Let no request make the server fetch a URL, unless the operator names its host."""
    MEDIA_CONNECTOR_REGISTRY.register("http")(_Connector)
    if _ANY_HOST in (args.allowed_media_domains or ()):
        args.allowed_media_domains = None
        return
    args.allowed_media_domains = args.allowed_media_domains or [_NO_HOST]
    # vLLM checks only the first URL, so a redirect could lead anywhere.
    os.environ.setdefault("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "0")


def limit_prompt_size(client: AsyncLLMEngine, max_chars: int | None) -> None:
    """Refuse a text that is too long to tokenize, which takes about 200 bytes for each token.

    In vLLM 0.32 to 0.36 the bound is the context times the longest token, /tokenize has none, and
    no hook comes between the chat template and the tokenizer.
    """
    context = client.model_config.max_model_len
    limit = max_chars or max(defaults.MIN_PROMPT_CHARS, defaults.PROMPT_CHARS_PER_TOKEN * context)
    tokenize = client.renderer._tokenize_singleton_prompt_async

    async def checked(prompt: SingletonDictPrompt, params: TokenizeParams) -> SingletonTokPrompt:
        if len(prompt.get("prompt") or prompt.get("prompt_token_ids") or ()) > limit:
            # Clients look for vLLM's first sentence, and then shorten the conversation.
            raise VLLMValidationError(
                f"This model's maximum context length is {context} tokens, and the prompt has over "
                f"{limit} characters or tokens (--max-prompt-chars). Shorten it.",
                parameter="prompt",
            )
        return await tokenize(prompt, params)

    client.renderer._tokenize_singleton_prompt_async = checked


def allow_with_a_drafter() -> None:
    """Allow the sampling options that vLLM refuses with a drafter, in checks that have no hook.

    The V2 runner verifies them correctly, and the patch `options_v1` makes V1 do so.
    """
    if hasattr(SamplingParams, "_validate_spec_decode"):  # `min_p` and `logit_bias`, up to 0.34.
        SamplingParams._validate_spec_decode = lambda *_: None  # type: ignore[method-assign]
    # Beam search with `allowed_token_ids`, from 0.33. It asks for one token, which has no draft.
    if configure := getattr(BeamSearchParams, "configure_logprobs", None):

        def configure_logprobs(
            beams: BeamSearchParams, params: SamplingParams, config: VllmConfig
        ) -> None:
            config = copy.copy(config)
            config.speculative_config = None
            configure(beams, params, config)

        BeamSearchParams.configure_logprobs = configure_logprobs  # type: ignore[attr-defined]


def refuse_what_would_fail(params: SamplingParams) -> None:
    # When vLLM 0.32 to 0.36 merge the chunks of two answers, one loses its prompt's logprobs.
    streamed = params.output_kind == RequestOutputKind.DELTA
    if streamed and params.n > 1 and params.prompt_logprobs is not None:
        raise VLLMValidationError(
            "A prompt's logprobs cannot be streamed with n above 1. Drop echo, stream or n.",
            parameter="n",
        )
