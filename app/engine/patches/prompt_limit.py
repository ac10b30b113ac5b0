"""Refuse a text that is too long to tokenize. A tokenizer takes some 200 bytes for each token.

vLLM's own bound is the context times the longest token, which can be above any body, and
/tokenize has none.
"""

from typing import Any

from vllm.exceptions import VLLMValidationError

_MIN_LIMIT = 1_000_000
_CHARS_PER_TOKEN = 16  # English prose has about four.


def limit_prompt_size(client: Any, stated: int | None) -> None:
    context = client.model_config.max_model_len
    limit = stated or max(_MIN_LIMIT, _CHARS_PER_TOKEN * context)
    tokenize = client.renderer._tokenize_singleton_prompt_async

    async def checked(prompt: Any, params: Any) -> Any:
        if len(prompt.get("prompt") or prompt.get("prompt_token_ids") or ()) > limit:
            # Clients look for vLLM's first sentence, and then shorten the conversation.
            raise VLLMValidationError(
                f"This model's maximum context length is {context} tokens, and the prompt has over "
                f"{limit} characters or tokens (--max-prompt-chars). Shorten it.",
                parameter="prompt",
            )
        return await tokenize(prompt, params)

    client.renderer._tokenize_singleton_prompt_async = checked
