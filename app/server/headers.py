"""The request headers that the gateway checks or rewrites before any handler sees them."""

import re
import uuid
from dataclasses import dataclass

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Receive, Scope, Send

from ..asgi import error_response
from ..errors import RequestError

ID_HEADER = "x-request-id"
# An id that is safe in any log format, and that a spreadsheet does not read as a formula.
_PLAIN_ID = re.compile(r"[A-Za-z0-9][\w.:/+=-]{0,255}", re.ASCII)
# The key is the last member of `baggage` and runs to its end, as nginx cannot escape a comma.
_MEMBER = re.compile(
    rb"(?:^|,)[ \t]*(?:draftgate-key=(?P<key>.*)|draftgate-record=(?P<record>[^,]*)"
    rb"|draftgate-request-id=(?P<id>[^,]*))"
)
_HEADERS = {"key": b"x-api-key", "record": b"x-draftgate-record", "id": b"x-request-id"}


@dataclass
class LimitHeaders:
    """Enforces `--h11-max-header-count`, since uvicorn has no such limit of its own."""

    app: ASGIApp
    max_headers: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http" and len(scope["headers"]) > self.max_headers:
            message = f"The request has more than {self.max_headers} headers. Send fewer."
            app = error_response(scope, RequestError(431, message, reason="headers"))
        await app(scope, receive, send)


def restore_from_baggage(scope: Scope) -> None:
    """Turn our members of the `baggage` header back into the headers that they stand for.

    On most routes vllm-router 0.1.17 passes on only W3C's trace headers, so nginx or the client
    copies ours into that one. They are removed from it, so that no tracer exports a key.
    """
    if not any(name == b"baggage" for name, _ in scope["headers"]):
        return
    kept, carried = [], {}
    for name, value in scope["headers"]:
        if name == b"baggage":
            for member in _MEMBER.finditer(value):
                if text := member[kind := str(member.lastgroup)].strip():
                    carried[_HEADERS[kind]] = text
            if not (value := _MEMBER.sub(b"", value).strip(b", ")):
                continue
        kept.append((name, value))
    arrived = {name for name, _ in kept}
    scope["headers"] = kept + [header for header in carried.items() if header[0] not in arrived]


def request_id(scope: Scope) -> str:
    """The client's id if safe, or a new one. vLLM reads the header, so it is replaced too."""
    headers = MutableHeaders(scope=scope)
    given = headers.get(ID_HEADER)
    if given is not None and _PLAIN_ID.fullmatch(given):
        return given
    generated = uuid.uuid4().hex
    if given is not None:
        headers[ID_HEADER] = generated
    return generated
