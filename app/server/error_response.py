"""An error as the client gets it: in OpenAI's shape, short, and without the request's text."""

import json
import math
import re
from collections.abc import Iterable

from starlette.responses import Response
from starlette.types import Scope

from ..errors import RequestError
from .scope import CONTEXT_KEY, route_path

_MAX_MESSAGE_CHARS = 500
_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
# Where pydantic and vLLM quote the value that they refuse. A number is harmless, and useful.
_QUOTED = re.compile(
    r" \[type=\w+, input_value=.*|(?:, | \()value=(?![-+.\de]{1,30}\)$).*", re.DOTALL
)
# The routes whose streams have named events and no [DONE].
_NAMED_EVENTS = ("/v1/messages", "/v1/responses")


def error_body(error: RequestError, *, typed: bool = False) -> bytes:
    """`typed` adds the top-level `type` that Anthropic's clients look for."""
    message = _QUOTED.sub(lambda match: ")" * match[0].startswith(","), error.message)
    if len(message) > _MAX_MESSAGE_CHARS:
        # Cut the middle: the client's long value is there, between the cause and the hint.
        message = f"{message[: _MAX_MESSAGE_CHARS - 103]}...{message[-100:]}"
    default_type = "server_error" if error.status >= 500 else "invalid_request_error"
    fields = {
        "message": message,
        "type": _TYPES.get(error.status, default_type),
        "param": error.param and error.param[:100],
        "code": error.status,
    }
    body = {"type": "error", "error": fields} if typed else {"error": fields}
    return json.dumps(body, separators=(",", ":")).encode()


def error_event(scope: Scope, error: RequestError) -> bytes:
    """The last event of a stream that fails after its headers were sent."""
    if route_path(scope).startswith(_NAMED_EVENTS):
        return b"event: error\ndata: " + error_body(error, typed=True) + b"\n\n"
    return b"data: " + error_body(error) + b"\n\ndata: [DONE]\n\n"


def error_response(
    scope: Scope, error: RequestError, headers: Iterable[tuple[bytes, bytes]] = ()
) -> Response:
    if ctx := scope.get(CONTEXT_KEY):
        ctx.error = error
    body = error_body(error, typed=route_path(scope).startswith("/v1/messages"))
    response = Response(body, error.status, media_type="application/json")
    response.raw_headers += [pair for pair in headers if not pair[0].startswith(b"content-")]
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    elif error.retry_after is not None:
        response.headers["Retry-After"] = str(math.ceil(error.retry_after))
        response.headers["Retry-After-Ms"] = str(math.ceil(1000 * error.retry_after))
    elif error.reason == "rate_limit":  # No wait would help. OpenAI's clients obey this header.
        response.headers["X-Should-Retry"] = "false"
    elif error.status == 503:
        response.headers.setdefault("Retry-After", "5" if error.reason == "not_ready" else "1")
    return response


def read_error(status: int, body: bytes) -> RequestError:
    """Parse an error body that vLLM, Starlette or a plug-in wrote."""
    try:
        outer = json.loads(body)
    except ValueError:
        outer = body.decode(errors="replace")
    fields = outer.get("error", outer.get("detail", outer)) if isinstance(outer, dict) else outer
    if not isinstance(fields, dict):
        return RequestError(status, str(fields) or "The request failed.")
    code, param = fields.get("code"), fields.get("param")
    return RequestError(
        code if isinstance(code, int) and 400 <= code <= 599 else status,
        str(fields.get("message", "The request failed.")),
        param if isinstance(param, str) else None,
    )
