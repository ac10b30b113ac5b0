"""Give each chat request that has no prediction its hints."""

from collections.abc import Awaitable, Callable
from typing import Any

from vllm import AsyncLLMEngine

from .... import request_context
from ..tokenizing import encode_text, max_tokens, on_tokenizer_thread
from . import hints_for

Handler = Callable[..., Awaitable[Any]]

_HINTED_FIELDS = {"tools", "tool_choice", "response_format", "structured_outputs"}


def with_hints(handle: Handler, client: AsyncLLMEngine, template: str | None) -> Handler:
    renderer = client.renderer

    def render(messages: list[dict[str, Any]]) -> str:
        return str(
            renderer.tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
        )

    def encode(request: Any) -> list[int]:
        body = request.model_dump(include=_HINTED_FIELDS, by_alias=True, warnings=False)
        # A message may hold an iterator, which a dump would consume.
        text = hints_for(body | {"messages": request.messages}, render)
        return encode_text(text, client)[: max_tokens(client)] if text else []

    async def handle_hints(request: Any, *args: Any, **kwargs: Any) -> Any:
        ctx = request_context.current.get()
        if ctx is not None and not ctx.prediction and renderer.tokenizer is not None:
            ctx.hints = await on_tokenizer_thread(client, lambda: encode(request))
        return await handle(request, *args, **kwargs)

    return handle_hints
