"""An error response in OpenAI's shape."""

from collections.abc import Mapping

from starlette.responses import JSONResponse


def refusal(
    status: int, kind: str, message: str, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    error = {"message": message, "type": kind, "param": None, "code": status}
    return JSONResponse({"error": error}, status, headers)
