"""Whose fault an exception in a request is, and what the client is told."""

from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.exceptions import VLLMError, VLLMValidationError
from vllm.v1.engine.exceptions import EngineDeadError

from ...errors import RequestError

DEAD = "The engine has stopped. Send the request again, or to another server."
UNSATISFIABLE = (
    "No output fits the requested format: it does not compile, or the vocabulary or another "
    "option rules out every token that it allows. Change the schema, or that option."
)
UNEXPECTED = "The server failed on this request. Its log has the place, under the request's id."


def explain(error: BaseException) -> RequestError:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, RequestError):
        return error
    if isinstance(error, EngineDeadError):
        return RequestError(503, DEAD)
    if isinstance(error, Exception) and (info := create_error_response(error).error).code != 500:
        return RequestError(info.code, info.message, info.param)
    # Starlette wraps an error that comes after the response's start.
    if error.__cause__ is not None and "response already started" in str(error):
        return explain(error.__cause__)
    return RequestError(500, UNEXPECTED)


def rejected(error: Exception) -> Exception:
    """vLLM answers 500 where its checks of a prompt raise one of Python's own errors."""
    if isinstance(error, ValueError | TypeError | OverflowError) and not isinstance(
        error, VLLMError
    ):
        return VLLMValidationError(str(error))  # type: ignore[no-any-return]
    return error
