"""Answer 401 to a request without a valid key."""

import hashlib
import hmac
import os
from collections.abc import Callable, Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ...errors import RequestError
from ..error_response import error_response
from ..scope import CONTEXT_KEY, route_path


class RequireKey:
    def __init__(
        self, app: ASGIApp, keys: Collection[str], requires_key: Callable[[str], bool], name: str
    ) -> None:
        self.app = app
        self._requires_key = requires_key
        self._message = f"The {name} is missing or wrong. Send it as `Authorization: Bearer KEY`."
        # Digests all have the same length, so comparing them does not leak a key's length.
        self._digests = [hashlib.sha256(os.fsencode(key)).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] != "lifespan" and self._requires_key(route_path(scope)):
            if not (digest := self._valid_digests(scope)):
                app = error_response(scope, RequestError(401, self._message, reason="key"))
            elif CONTEXT_KEY in scope:
                scope[CONTEXT_KEY].key_digest = digest
        await app(scope, receive, send)

    def _valid_digests(self, scope: Scope) -> bytes:
        """The joined digests of the valid keys in the two headers. Empty if neither is valid."""
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        digests = [hashlib.sha256(key.strip(" ").encode("latin-1")).digest() for key in offered]
        valid = {a for a in digests for b in self._digests if hmac.compare_digest(a, b)}
        return b"".join(sorted(valid))
