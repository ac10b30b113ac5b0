"""Answer 401 to a request without a valid key, and note whose a valid one is."""

from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ...config.key_file import Key
from ...errors import RequestError
from ..error_response import error_response
from ..keys.ring import KeyRing
from ..scope import API_KEY, CONTEXT_KEY, route_path


class RequireKey:
    def __init__(
        self, app: ASGIApp, ring: KeyRing, requires_key: Callable[[str], bool], admin: bool = False
    ) -> None:
        self.app = app
        self._ring = ring
        self._requires_key = requires_key
        self._admin = admin
        name = "admin key" if admin else "API key"
        self._message = f"The {name} is missing or wrong. Send it as `Authorization: Bearer KEY`."

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] != "lifespan" and self._requires_key(route_path(scope)):
            if not (keys := self._valid_keys(scope)):
                app = error_response(scope, RequestError(401, self._message, reason="key"))
            elif not self._admin and (ctx := scope.get(CONTEXT_KEY)):
                key = scope[API_KEY] = keys[0]
                ctx.key_name, ctx.key_priority = key.name, key.terms.priority
                ctx.key_digest = b"".join(sorted({one.digest for one in keys}))
        await app(scope, receive, send)

    def _valid_keys(self, scope: Scope) -> list[Key]:
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        found = (self._ring.find(key.strip(" ").encode("latin-1")) for key in offered)
        return [key for key in found if key is not None]
