"""An error as the client gets it: in OpenAI's shape, short, and without the request's text."""

import json
import re
from collections.abc import Iterable

from starlette.responses import Response
from starlette.types import Scope

from ..errors import RequestError
from .scope import EXCHANGE, route_path

LONGEST = 500
_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
# Where pydantic and vLLM quote the value that they refuse. A number is harmless, and useful.
_QUOTED = re.compile(
    r" \[type=\w+, input_value=.*|(?:, | \()value=(?![-+.\de]{1,30}\)$).*", re.DOTALL
)
# Their streams have named events and no [DONE].
_NAMED_EVENTS = ("/v1/messages", "/v1/responses")


def error_body(error: RequestError, *, typed: bool = False) -> bytes:
    """Anthropic's clients look for a `type` at the top as well."""
    message = _QUOTED.sub(lambda match: ")" * match[0].startswith(","), error.message)
    if len(message) > LONGEST:  # The long part is a client's value, between cause and cure.
        message = f"{message[: LONGEST - 103]}...{message[-100:]}"
    otherwise = "server_error" if error.status >= 500 else "invalid_request_error"
    fields = {
        "message": message,
        "type": _TYPES.get(error.status, otherwise),
        "param": error.param and error.param[:100],
        "code": error.status,
    }
    body = {"type": "error", "error": fields} if typed else {"error": fields}
    return json.dumps(body, separators=(",", ":")).encode()


def error_event(scope: Scope, error: RequestError) -> bytes:
    """The end of a stream that has begun."""
    if route_path(scope).startswith(_NAMED_EVENTS):
        return b"event: error\ndata: " + error_body(error, typed=True) + b"\n\n"
    return b"data: " + error_body(error) + b"\n\ndata: [DONE]\n\n"


def refusal(
    scope: Scope, error: RequestError, headers: Iterable[tuple[bytes, bytes]] = ()
) -> Response:
    if exchange := scope.get(EXCHANGE):
        exchange.error = error
    body = error_body(error, typed=route_path(scope).startswith("/v1/messages"))
    response = Response(body, error.status, media_type="application/json")
    response.raw_headers += [pair for pair in headers if not pair[0].startswith(b"content-")]
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    elif error.status == 503:
        response.headers.setdefault("Retry-After", "5" if error.reason == "not_ready" else "1")
    return response


def read_error(status: int, body: bytes) -> RequestError:
    """The error in a body of vLLM's, Starlette's or a plug-in's."""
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
