"""OpenAI's Predicted Outputs: read `prediction` from a request, and report what became of it.

A chat request that has none gets `hints` in its place.
"""

import contextlib
import json
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import FastAPI
from starlette.datastructures import State
from vllm import AsyncLLMEngine
from vllm.entrypoints.serve.engine.protocol import CompletionTokenUsageInfo
from vllm.renderers.chat_utils import load_chat_template

from ... import request_context
from ...errors import RequestError
from ...request_context import RequestContext, Usage
from ..settings import LookupSettings
from .hints.requests import Handler, with_hints
from .tokenizing import encode_text, max_tokens, on_tokenizer_thread

_FIELD = "prediction"
_HANDLERS = {
    "openai_serving_chat": "create_chat_completion",
    "openai_serving_completion": "create_completion",
}
# Prose has about four characters a token. A longer text is refused without being tokenized.
_MAX_CHARS_PER_TOKEN = 32
_WRONG_SHAPE = (
    'prediction has the wrong shape. Send {"type": "content", "content": TEXT}, where TEXT is a '
    'string or a list of {"type": "text", "text": STRING}.'
)
_PART = {
    "type": "object",
    "properties": {"type": {"const": "text"}, "text": {"type": "string"}},
    "required": ["type", "text"],
}
_SCHEMA = {
    "type": ["object", "null"],
    "description": "Text that the answer is likely to repeat. It changes only the speed.",
    "properties": {
        "type": {"const": "content"},
        "content": {"anyOf": [{"type": "string"}, {"type": "array", "items": _PART}]},
    },
    "required": ["type", "content"],
}


def take_predictions(state: State, client: AsyncLLMEngine, chat_template: str | None) -> None:
    """vLLM's handlers accept the field and ignore it, and have no hook for a field of ours."""
    if LookupSettings.of(client.vllm_config) and (chat := state.openai_serving_chat) is not None:
        template = load_chat_template(chat_template)
        chat.create_chat_completion = with_hints(chat.create_chat_completion, client, template)
    for name, method in _HANDLERS.items():
        if (serving := getattr(state, name, None)) is not None:
            setattr(serving, method, _with_prediction(getattr(serving, method), client))


def document_prediction(app: FastAPI) -> None:
    describe = app.openapi

    def with_field() -> dict[str, Any]:
        document = describe()
        for name in ("ChatCompletionRequest", "CompletionRequest"):
            if schema := document["components"]["schemas"].get(name):
                schema["properties"][_FIELD] = _SCHEMA
        return document

    app.openapi = with_field  # type: ignore[method-assign]


def _with_prediction(handle: Handler, client: AsyncLLMEngine) -> Handler:
    async def handle_prediction(request: Any, *args: Any, **kwargs: Any) -> Any:
        given, ctx = getattr(request, _FIELD, None), request_context.current.get()
        if given is None or ctx is None:
            return await handle(request, *args, **kwargs)
        ctx.prediction = await _tokenize(_text(given), client)
        answer = await handle(request, *args, **kwargs)
        if isinstance(answer, AsyncGenerator):
            return _stream_with_counts(answer, ctx)
        if (usage := getattr(answer, "usage", None)) is not None:
            details = usage.completion_tokens_details
            usage.completion_tokens_details = CompletionTokenUsageInfo(
                **(details.model_dump() if details else {}),
                **_counts(ctx, usage.completion_tokens),
            )
        return answer

    return handle_prediction


def _text(given: Any) -> str:
    if isinstance(given, dict) and given.get("type") == "content":
        content = given.get("content")
        if isinstance(content, str):
            return content
        if isinstance(content, list) and all(map(_is_text_part, content)):
            return "".join(part["text"] for part in content)
    raise RequestError(400, _WRONG_SHAPE, _FIELD)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str


async def _tokenize(text: str, client: AsyncLLMEngine) -> list[int]:
    limit = max_tokens(client)
    too_long = f"A prediction holds at most {limit} tokens on this server. Send only its beginning."
    if len(text) > limit * _MAX_CHARS_PER_TOKEN:
        raise RequestError(400, too_long, _FIELD)
    if client.renderer.tokenizer is None:
        return []

    def encode() -> list[int]:
        # Models mostly write LF, even for a file with CRLF. The text as it was given follows that.
        tokens = encode_text(text.replace("\r\n", "\n"), client)
        if len(tokens) > limit:
            raise RequestError(400, too_long, _FIELD)
        return (tokens + encode_text(text, client))[:limit] if "\r\n" in text else tokens

    return await on_tokenizer_thread(client, encode)


def _counts(ctx: RequestContext, delivered: int | None) -> dict[str, int]:
    usage = ctx.usage or Usage()
    return {
        # The engine may be some steps ahead of a stream.
        "accepted_prediction_tokens": min(usage.accepted_prediction_tokens, delivered or 0),
        "rejected_prediction_tokens": usage.rejected_prediction_tokens,
    }


async def _stream_with_counts(
    chunks: AsyncGenerator[str, None], ctx: RequestContext
) -> AsyncGenerator[str, None]:
    async with contextlib.aclosing(chunks):
        async for chunk in chunks:
            if '"usage":{' not in chunk:  # In a string, the quotes would be escaped.
                yield chunk
                continue
            yield "\n\n".join(_event_with_counts(event, ctx) for event in chunk.split("\n\n"))


def _event_with_counts(event: str, ctx: RequestContext) -> str:
    if not event.startswith("data: {"):
        return event
    body = json.loads(event.removeprefix("data: "))
    if usage := body.get("usage"):
        details = usage.get("completion_tokens_details") or {}
        usage["completion_tokens_details"] = details | _counts(ctx, usage["completion_tokens"])
    return f"data: {json.dumps(body, ensure_ascii=False, separators=(',', ':'))}"
