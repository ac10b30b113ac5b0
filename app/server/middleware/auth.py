"""Answer 401 to a request without a valid key, and note whose a valid one is."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ...errors import RequestError, UsageError
from ...keys.file import Key
from ...keys.metrics_key import MetricsKeyFile
from ...keys.ring import KeyRing
from ..error_response import error_response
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
            if not (keys := _valid_keys(scope, self._ring)):
                app = error_response(scope, RequestError(401, self._message, reason="key"))
            elif not self._admin and (ctx := scope.get(CONTEXT_KEY)):
                key = scope[API_KEY] = keys[0]
                ctx.key_name, ctx.key_priority = key.name, key.terms.priority
                ctx.key_digest = b"".join(sorted({one.digest for one in keys}))
        await app(scope, receive, send)


class MetricsReaders:
    """Who may see all of `/metrics`: the holders of a key in `rings`, or of the metrics key."""

    def __init__(self, rings: Sequence[KeyRing], metrics_key: MetricsKeyFile | None) -> None:
        self._rings = rings
        self._metrics_key = metrics_key

    async def include(self, scope: Scope) -> bool:
        if any(_valid_keys(scope, ring) for ring in self._rings):
            return True
        if self._metrics_key is not None and any(_offered_keys(scope)):
            # Prometheus reads the file for each scrape too, so the two agree after any change.
            with contextlib.suppress(UsageError):
                key = await asyncio.to_thread(self._metrics_key.read)
                return bool(_valid_keys(scope, KeyRing([key])))
        return False


def _offered_keys(scope: Scope) -> list[bytes]:
    headers = Headers(scope=scope)
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return [key.strip(" ").encode("latin-1") for key in offered]


def _valid_keys(scope: Scope, ring: KeyRing) -> list[Key]:
    return [key for key in map(ring.find, _offered_keys(scope)) if key is not None]
