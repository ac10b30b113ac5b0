"""Build the chunks of a stream without a check that is meant for requests.

vLLM's base class looks for unknown fields, in Python, in order to log them. Its answers inherit
that, at several calls for each chunk.
"""

from typing import Any

from pydantic_core import SchemaValidator
from vllm.entrypoints.openai.chat_completion import protocol as chat
from vllm.entrypoints.openai.completion import protocol as completion

from .schemas import rewritten

CHUNK_CLASSES = (
    chat.DeltaMessage,
    chat.ChatCompletionResponseStreamChoice,
    chat.ChatCompletionStreamResponse,
    completion.CompletionResponseStreamChoice,
    completion.CompletionStreamResponse,
)


def lighten_chunks() -> None:
    for kind in CHUNK_CLASSES:
        kind.model_rebuild()  # In case it was deferred.
        schema = rewritten(kind.__pydantic_core_schema__, _without_the_check)
        kind.__pydantic_validator__ = SchemaValidator(schema, _use_prebuilt=False)


def _without_the_check(schema: dict[str, Any]) -> dict[str, Any]:
    if schema.get("type") != "function-wrap":
        return schema
    if getattr(schema["function"]["function"], "__name__", None) != "__log_extra_fields__":
        return schema
    return {**schema["schema"], **{key: schema[key] for key in schema.keys() & {"ref"}}}
