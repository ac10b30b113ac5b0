"""Restore the headers that came through vllm-router in `baggage`.

On most routes vllm-router 0.1.17 passes on only W3C's trace headers. So `deploy/router/nginx.conf`,
or the client, copies ours into that one.
"""

import re

from starlette.types import ASGIApp, Receive, Scope, Send

# The key is the last member and runs to the end, because nginx cannot escape a comma in it.
_MEMBER = re.compile(
    rb"(?:^|,)[ \t]*(?:draftgate-key=(?P<key>.*)|draftgate-record=(?P<record>[^,]*)"
    rb"|draftgate-request-id=(?P<id>[^,]*))"
)
_HEADERS = {"key": b"x-api-key", "record": b"x-draftgate-record", "id": b"x-request-id"}


class RestoreHeaders:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if any(name == b"baggage" for name, _ in scope.get("headers", ())):
            scope["headers"] = _restored(scope["headers"])
        await self.app(scope, receive, send)


def _restored(headers: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    """Our members leave `baggage`, so that no tracing middleware exports a key."""
    kept, carried = [], {}
    for name, value in headers:
        if name == b"baggage":
            for member in _MEMBER.finditer(value):
                if text := member[kind := str(member.lastgroup)].strip():
                    carried[_HEADERS[kind]] = text
            if not (value := _MEMBER.sub(b"", value).strip(b", ")):
                continue
        kept.append((name, value))
    arrived = {name for name, _ in kept}
    return kept + [header for header in carried.items() if header[0] not in arrived]
