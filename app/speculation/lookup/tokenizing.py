"""Turn a prediction's text, or that of the hints, into tokens that the engine can take."""

import asyncio
from collections.abc import Callable

from vllm import AsyncLLMEngine

from .messages import MAX_PREDICTION_TOKENS


def max_tokens(client: AsyncLLMEngine) -> int:
    return min(int(client.model_config.max_model_len), MAX_PREDICTION_TOKENS)


def encode_text(text: str, client: AsyncLLMEngine) -> list[int]:
    # JSON can hold half of a surrogate pair, which a tokenizer refuses.
    plain, vocabulary = text.encode(errors="replace").decode(), client.model_config.get_vocab_size()
    tokens = client.renderer.tokenizer.encode(plain, add_special_tokens=False)
    # A tokenizer may know tokens that the model lacks, and one of those would end the engine.
    return [token for token in tokens if 0 <= token < vocabulary]


async def on_tokenizer_thread(client: AsyncLLMEngine, encode: Callable[[], list[int]]) -> list[int]:
    """These are vLLM's own threads, because the tokenizer is not thread-safe."""
    return await asyncio.get_running_loop().run_in_executor(client.renderer._executor, encode)
