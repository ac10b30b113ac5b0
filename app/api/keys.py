"""Close every route but the open ones to clients without a key."""

import hashlib
import hmac
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from app.api.paths import route_path
from app.api.refusal import refusal

OPEN_ROUTES = frozenset({"/health", "/ready", "/metrics"})


class RequireKey:
    def __init__(self, app: ASGIApp, keys: Collection[str]) -> None:
        self.app = app
        # Digests have one length, so comparing them tells nothing about a key's.
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or route_path(scope) in OPEN_ROUTES or self._has_key(scope):
            await self.app(scope, receive, send)
            return
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        answer = refusal(401, "authentication_error", message, {"WWW-Authenticate": "Bearer"})
        await answer(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        digests = [hashlib.sha256(key.encode("latin-1")).digest() for key in offered]
        return any([hmac.compare_digest(a, b) for a in digests for b in self._digests])  # noqa: C419
