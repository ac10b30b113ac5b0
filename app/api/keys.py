"""Close every route but the open ones to clients without a key."""

import hashlib
import hmac
import os
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from app.api.refusal import refusal
from app.api.scope import route_path
from app.exchange import RequestError

_NO_KEY = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."


class RequireKey:
    def __init__(self, app: ASGIApp, keys: Collection[str], open_routes: Collection[str]) -> None:
        self.app = app
        self._open = open_routes
        # Digests have one length, so comparing them tells nothing about a key's.
        self._digests = [hashlib.sha256(os.fsencode(key)).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self.app
        if not (
            scope["type"] == "lifespan" or route_path(scope) in self._open or self._has_key(scope)
        ):
            answer = refusal(scope, RequestError(401, _NO_KEY, reason="key"))
        await answer(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        digests = [hashlib.sha256(key.strip(" ").encode("latin-1")).digest() for key in offered]
        return any([hmac.compare_digest(a, b) for a in digests for b in self._digests])  # noqa: C419
