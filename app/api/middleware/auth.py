"""Close routes to clients without a key."""

import hashlib
import hmac
import os
from collections.abc import Callable, Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ...errors import RequestError
from ..error_response import refusal
from ..scope import EXCHANGE, route_path


class RequireKey:
    def __init__(
        self, app: ASGIApp, keys: Collection[str], closes: Callable[[str], bool], name: str
    ) -> None:
        self.app = app
        self._closes = closes
        self._message = f"The {name} is missing or wrong. Send it as `Authorization: Bearer KEY`."
        # Digests have one length, so comparing them tells nothing about a key's.
        self._digests = [hashlib.sha256(os.fsencode(key)).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self.app
        if scope["type"] != "lifespan" and self._closes(route_path(scope)):
            if not (digest := self._valid_keys(scope)):
                answer = refusal(scope, RequestError(401, self._message, reason="key"))
            elif EXCHANGE in scope:
                scope[EXCHANGE].key_digest = digest
        await answer(scope, receive, send)

    def _valid_keys(self, scope: Scope) -> bytes:
        """The digest of the request's key, or of both if it has two. Empty if it has none."""
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        digests = [hashlib.sha256(key.strip(" ").encode("latin-1")).digest() for key in offered]
        valid = {a for a in digests for b in self._digests if hmac.compare_digest(a, b)}
        return b"".join(sorted(valid))
