"""What every middleware shares: which route a request is for, and how an error is sent."""

import json
import math
import re
from collections.abc import Iterable

from starlette.responses import Response
from starlette.types import Message, Scope

from .errors import RequestError
from .request_context import RequestContext

# These routes answer while the model loads and while the gateway drains, and need no API key.
PROBES = frozenset({"/health", "/ready", "/metrics"})
ADMIN, ADMIN_DRAFTER = "/admin/speculation", "/admin/drafter"
ADMIN_ROUTES = frozenset({ADMIN, ADMIN_DRAFTER})
ADAPTERS = frozenset({"/v1/load_lora_adapter", "/v1/unload_lora_adapter"})
# The routes that generate, each with the fields of its body that may hold several prompts.
PROMPT_FIELDS = {
    "/v1/completions": ("prompt", "prompt_embeds"),
    "/v1/chat/completions": (),
    "/v1/chat/completions/batch": ("messages",),
    "/v1/responses": (),
    "/v1/messages": (),
}
# Where a scope holds its `RequestContext`, and its `Share` if the caller's key has limits.
CONTEXT_KEY, SHARE_KEY = "draftgate.ctx", "draftgate.share"
CLIENT_LEFT = 499  # nginx's status for a client that disconnected.

_MAX_MESSAGE_CHARS = 500
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
# Where pydantic and vLLM quote the value that they refuse. A quoted number is left in.
_QUOTED = re.compile(
    r" \[type=\w+, input_value=.*|(?:, | \()value=(?![-+.\de]{1,30}\)$).*", re.DOTALL
)


def route_path(scope: Scope) -> str:
    """The path without `--root-path`, whether or not a proxy has already stripped it."""
    # Older Starlettes match a route despite a final newline, which must not get past a check.
    path: str = scope["path"].removesuffix("\n")
    root = scope.get("root_path", "")
    return path[len(root) :] if path.startswith(f"{root}/") else path


def takes_a_slot(scope: Scope) -> bool:
    """The admin routes take no slot in the queue, so that they answer when the queue is full."""
    return scope["method"] not in ("GET", "HEAD") and route_path(scope) not in ADMIN_ROUTES


def is_stream(start: Message) -> bool:
    kinds = (value for name, value in start["headers"] if name == b"content-type")
    return next(kinds, b"").startswith(b"text/event-stream")


def context_of(scope: Scope) -> RequestContext:
    ctx: RequestContext = scope[CONTEXT_KEY]
    return ctx


def client_message(error: RequestError) -> str:
    """The error's message, shortened and without any text that it quotes from the request."""
    message = _QUOTED.sub(lambda match: ")" * match[0].startswith(","), error.message)
    if len(message) <= _MAX_MESSAGE_CHARS:
        return message
    # The middle is cut, because a long value stands between the cause and the cure.
    return f"{message[: _MAX_MESSAGE_CHARS - 103]}...{message[-100:]}"


def error_body(error: RequestError, *, typed: bool = False) -> bytes:
    """An error in OpenAI's shape. `typed` adds the top-level `type` of Anthropic's."""
    default_type = "server_error" if error.status >= 500 else "invalid_request_error"
    fields = {
        "message": client_message(error),
        "type": _ERROR_TYPES.get(error.status, default_type),
        "param": error.param and error.param[:100],
        "code": error.status,
    }
    body = {"type": "error", "error": fields} if typed else {"error": fields}
    return json.dumps(body, separators=(",", ":")).encode()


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
