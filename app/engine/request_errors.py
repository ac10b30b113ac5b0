"""Whose fault an exception in a request is, and what the client is told."""

from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.exceptions import VLLMError, VLLMValidationError
from vllm.v1.engine.exceptions import EngineDeadError

from app.exchange import RequestError

DEAD = "The engine has stopped. Send the request again, or to another server."
_UNEXPECTED = "The server failed on this request. Its log has the place, under the request's id."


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
    if isinstance(error, RuntimeError) and isinstance(error.__cause__, VLLMError):
        return explain(error.__cause__)
    return RequestError(500, _UNEXPECTED)


def rejected(error: Exception) -> Exception:
    """vLLM answers 500 where its checks of a prompt raise one of Python's own errors."""
    if isinstance(error, ValueError | TypeError | OverflowError) and not isinstance(
        error, VLLMError
    ):
        return VLLMValidationError(str(error))  # type: ignore[no-any-return]
    return error
